"""What the workload's workflows look like, worked out from their recipes without asking the library."""

from dataclasses import dataclass, field, replace

from queuety_celery import Limit

_SIGNALS_TAKEN = {
    **dict.fromkeys(("signal", "reminded", "approval", "input", "decision", "timeout"), 1),
    "signals": 2,
}


@dataclass(frozen=True)
class Step:
    name: str
    kind: str
    """The kind of its part, "goto", "repeat", or "work" for a step with nothing special about it."""
    undo: str | None = None
    following: str | None = None
    """Where the run goes unless the step jumps. None stands for the end."""
    jump: str | None = None
    child: str | None = None
    """The name of the workflow that it starts."""

    @property
    def signals_taken(self):
        return _SIGNALS_TAKEN.get(self.kind, 0)

    @property
    def awaits_one_child(self):
        return self.kind in ("child", "owned_child")

    @property
    def has_legs(self):
        """Or a child that is undone in the same way."""
        return self.child is not None and self.kind not in ("child", "agents")

    def leads_to(self, event_kind):
        """The steps that may come next, once the run has left this one with such an event."""
        if event_kind == "step_interrupted":  # only ever to cancel the run, which stays where it is
            return {self.name}
        if event_kind == "step_failed" or (event_kind == "step_completed" and self.kind == "goto"):
            return {self.jump} if self.jump else set()
        if event_kind == "step_completed" and self.kind in ("choose", "repeat"):
            return {self.jump, self.following}
        return {self.following}


@dataclass
class Outline:
    compensate_on_failure: bool
    listens: bool
    limit: Limit | None
    steps: dict = field(default_factory=dict)
    first: str | None = None


def of(recipe, name, limit, ends_in_refusal):
    outline = Outline(recipe.compensate_on_failure, recipe.listens, limit)

    def add(steps, afterwards):
        for step in reversed(steps):
            outline.steps[step.name] = replace(step, following=step.following or afterwards)
            afterwards = step.name
        return afterwards

    def add_parts(parts, prefix, within, afterwards):
        """Last to first, so that each knows what follows it. Returns the name of the first step."""
        for number, part in reversed(list(enumerate(parts))):
            afterwards = add(steps_of(part, f"{prefix}{number}", within, afterwards), afterwards)
        return afterwards

    def steps_of(part, place, within, afterwards):
        kind, own = part.kind, f"{within}{part.kind}{place}"
        step = Step(own, kind, part.undo, child=f"{name}.{kind}{place}" if part.inner else None)
        if kind in ("choose", "caught", "caught_legs"):
            step = replace(step, jump=add([Step(f"{own}.sorry.amends", "work", "whole")], afterwards))
        match kind:
            case "loop":
                tail = [Step(f"{own}.count", "work"), Step(f"{own}.repeat", "repeat", part.undo, jump=own)]
                body = add_parts(part.inner, f"{place}.", within, add(tail, afterwards))
                return [Step(own, "work", following=body)]
            case "detour":
                side = add_parts(part.inner, f"{place}.", f"{own}.side.", afterwards)
                return [Step(own, "goto", part.undo, jump=side)]
            case "race":
                return [Step(f"{own}.first", kind), step]
            case "timeout":
                return [step, Step(f"{own}.next", "work")]
            case "agents":
                gather = [Step(f"{own}.wait", "work"), Step(f"{own}.gather", "work", part.undo)]
                return [Step(f"{own}.plan", "work"), replace(step, undo=None), *gather]
            case "legs" | "racing_legs" | "caught_legs":
                return [Step(f"{own}.plan", "work"), step]
        return [step]

    ending = [Step("last", "work"), *[Step("refuse", "work")] * ends_in_refusal]
    outline.first = add_parts(recipe.parts, "", "", add(ending, None))
    return outline
