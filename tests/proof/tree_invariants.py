"""What must hold of legs, of signals that a run takes at any time, and of its hooks."""

from collections import Counter


def _legs(run):
    """With the visit that started each. A child under ``compensate=True`` is undone as a leg is."""
    return [
        (visit, leg)
        for visit in run.visits
        if visit.children and visit.step.has_legs
        for leg in visit.children
    ]


def _stood(visit, leg):
    """Whether its step completed, and with this leg's result."""
    if visit.ended_in != "step_completed":
        return False
    if visit.step.awaits_one_child:
        return leg is visit.children[-1]
    return any(one.kind == "branch_completed" and one.note == f"workflow {leg.id}" for one in visit.events)


def _may_have_been_replaced(visit, leg):
    """After a retry, one that had undone itself gives way to a new one, and stays failed."""
    kinds = [one.kind for one in visit.events if one.kind == "retried" or one.note == f"workflow {leg.id}"]
    if not visit.step.awaits_one_child:
        kinds = kinds[kinds.index("leg_failed") :] if "leg_failed" in kinds else []
    return "retried" in kinds and leg is not visit.children[-1]


def undoes_the_legs_that_it_must(run, evidence):
    """All of them with the run. Otherwise, those of a step that it left and those that did not count."""
    for visit, leg in _legs(run):
        if visit.end is None and not run.is_undone:
            continue  # the step is still open
        status, compensation = leg.now.status, leg.now.compensation
        if is_kept := _stood(visit, leg) and not run.is_undone:
            is_right = status == "completed"
        else:
            is_right = leg.is_undone and compensation in (None, "completed")
            is_right = is_right and (status == "cancelled" or _may_have_been_replaced(visit, leg))
        if not is_right:
            yield f"has the leg {leg.id}, which is {status}, with compensation {compensation}"
        if (noted := evidence.legs_noted.get(leg.id)) not in (None, "counted" if is_kept else "undone"):
            yield f"has the leg {leg.id}, which is {status} and listed as {noted}"


def compensates_each_step_once(run, evidence):
    if run.is_undone:
        called = Counter(effect.step for _, effect in run.first_calls("undo"))
        done = Counter(event.step_name for event in run.having("compensation_completed"))
        if not (owed := evidence.undos_noted[run.id]) == called == done:
            yield f"owed {dict(owed)}, called {dict(called)}, and recorded {dict(done)}"


def _undos_of_tree(run):
    """Where in the log each compensation of this run, and of the runs that it owns, was first called."""
    own = [order for order, _ in run.first_calls("undo")]
    return own + [order for _, leg in _legs(run) for order in _undos_of_tree(leg)]


def _undos_by_visit(run):
    """Where in the log each visit's compensation was first called. A step's last is for its first visit."""
    calls, found = run.first_calls("undo"), {}
    for visit in run.visits:
        if visit.is_owed_an_undo or (visit is run.stopped_in and visit.step):
            for call in [call for call in calls if call[1].step == visit.step.name][-1:]:
                found[visit.number] = call[0]
                calls.remove(call)
    return found


def undoes_legs_in_their_place(run, _):
    """After the steps that followed them, and before their own step, earlier steps and an error route."""
    for visit, leg in _legs(run):
        if not (theirs := _undos_of_tree(leg)):
            continue
        undos = _undos_by_visit(run)
        later = [order for number, order in undos.items() if number <= visit.number]
        if visit.ended_in == "step_failed":
            route = (visit.step.jump, visit.trail_after)
            later += [order for order, one in run.first_calls("do") if (one.step, one.trail) == route]
        if later and min(later) < max(theirs):
            yield f"went on before its leg {leg.id} was undone"
        earlier = [order for number, order in undos.items() if number > visit.number]
        own = [order for order, _ in leg.first_calls("undo")]
        if _stood(visit, leg) and earlier and own and min(own) < max(earlier):
            yield f"undid its leg {leg.id} before the steps that followed it"


def handles_each_signal_once_and_in_order(run, _):
    if not run.outline.listens:
        return
    sent = [signal.data["number"] for signal in run.signals if signal.name == "note"]
    handled = run.now.state.get(f"noise{run.id}") or []
    if handled != (sent if run.having("completed") else sent[: len(handled)]):
        yield f"was sent the notes {sent}, and handled {handled}"


def runs_a_hook_for_each_ending(run, _):
    hooks = Counter(event.step_name for event in run.having("hook_completed"))
    for hook, ending in (("on_failure", "failed"), ("on_complete", "completed")):
        if hooks[hook] != (endings := len(run.having(ending))) * run.outline.listens:
            yield f"has {ending} {endings} time(s), and ran {hook} {hooks[hook]} time(s)"


CHECKS = (
    undoes_the_legs_that_it_must,
    compensates_each_step_once,
    undoes_legs_in_their_place,
    handles_each_signal_once_and_in_order,
    runs_a_hook_for_each_ending,
)
