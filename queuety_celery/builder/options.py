"""Compensation, guardrails and the other options of a whole workflow."""

from dataclasses import replace
from typing import Literal, get_args

from typing_extensions import Self

from ..errors import DefinitionError
from ..handlers.registry import StateHandler
from ..limit import Limit, to_document
from ..model import Priority, PriorityName
from ..values import checks
from ..values.checks import Seconds
from .base import BuilderBase

WhenFull = Literal["wait", "skip", "replace"]
_MOST_SEARCH_PATHS = 20


class Options(BuilderBase):
    # Compensation

    def compensate_with(self, handler: StateHandler, *, partial: bool | None = None) -> Self:
        """Undo the step before with ``handler(snapshot)``, once it has completed.

        With ``partial=True`` it is undone even if it only started, and with ``False`` never then. Left out,
        a step that may have had its effect is held for a person to decide.
        """
        if not self._plan.steps:
            raise DefinitionError("compensate_with() undoes the step before it. Add that step first.")
        *earlier, last = self._plan.steps
        if last.compensation:
            raise DefinitionError(f"Step {last.name!r} is already compensated with {last.compensation}.")
        last = replace(
            last,
            compensation=self._registry.name_of(handler),
            partial=None if partial is None else bool(partial),
        )
        return self._with(steps=(*earlier, last))

    def compensate_on_failure(self) -> Self:
        """Undo the completed steps when the run fails, and not only when it is cancelled."""
        return self._with(compensate_on_failure=True)

    def on_cancel(self, handler: StateHandler) -> Self:
        """Run ``handler(state)`` after a cancelled run's compensations."""
        return self._with(on_cancel=self._registry.name_of(handler))

    def on_failure(self, handler: StateHandler) -> Self:
        """Run ``handler(state)`` each time the run fails, after any compensations."""
        return self._with(on_failure=self._registry.name_of(handler))

    def on_complete(self, handler: StateHandler) -> Self:
        """Run ``handler(state)`` when the run completes."""
        return self._with(on_complete=self._registry.name_of(handler))

    # Guardrails

    def must_complete_within(
        self, seconds: Seconds = 0, minutes: float = 0, hours: float = 0, days: float = 0
    ) -> Self:
        """Fail the run if it has not ended this long after its dispatch, even if it waits or is paused.

        A worker checks this, so an overdue run keeps its status while no worker is running.
        """
        length = checks.duration("must_complete_within", seconds, minutes, hours, days)
        return self._with(deadline_seconds=checks.seconds("must_complete_within", length, positive=True))

    def on_deadline(self, handler: StateHandler) -> Self:
        """Run ``handler(state)`` when ``must_complete_within`` runs out."""
        return self._with(on_deadline=self._registry.name_of(handler))

    def max_transitions(self, n: int) -> Self:
        """Fail the run if it would complete more than ``n`` steps, repeated ones included."""
        return self._with(max_transitions=checks.count("max_transitions", n))

    def max_for_each_items(self, n: int) -> Self:
        """Fail the run if a ``for_each`` has more than ``n`` items."""
        return self._with(max_for_each_items=checks.count("max_for_each_items", n))

    def max_state_bytes(self, n: int) -> Self:
        """Fail the run if its encoded state would grow past ``n`` bytes.

        The output is refused, and its step has not completed. A payload that is too large is refused at once.
        """
        return self._with(max_state_bytes=checks.count("max_state_bytes", n))

    def max_cost_units(self, n: int) -> Self:
        """Fail the run if its handlers' ``cost_units`` would add up to more than ``n``.

        A handler costs 1 unless it says otherwise. A step is charged once, when it is entered, and a fan-out
        for all its branches and its reducer. Further attempts, compensations, hooks and children cost
        nothing.
        """
        return self._with(max_cost_units=checks.count("max_cost_units", n))

    def max_started_workflows(self, n: int) -> Self:
        """Fail the run if it would start more than ``n`` other runs."""
        return self._with(max_started_workflows=checks.count("max_started_workflows", n))

    def prune_state_after(self, steps: int = 2) -> Self:
        """Keep only the payload's keys and those written by the last ``steps`` completed steps.

        Delays and repeats count too, so in a loop of a step, a repeat and a delay, the step sees its last
        output only with ``steps=3``. Keys that ``on_signal`` wrote are kept. The timeline and the snapshots
        are not pruned.
        """
        return self._with(prune_after=checks.count("prune_state_after", steps))

    def with_limit(self, limit: Limit, when_full: WhenFull = "wait") -> Self:
        """Limit whole runs, from their start until they and their compensations have ended.

        Only one of a workflow's limits may skip or replace, and that one needs a ``concurrency``. A child or
        a leg always waits for its slot, and so does a run that is retried, rewound, forked or replayed. The
        deadline includes the wait. The hooks of a run that ends before it has started need no slot.
        """
        if not isinstance(limit, Limit):
            raise checks.wrong("with_limit's argument", "a Limit", limit)
        if limit.opens_on:
            raise DefinitionError(
                f"The limit {limit.name!r} is a breaker, which counts a handler's failures. Give it to the "
                "handlers that make the calls, as in @queuety.handler(limits=[limit])."
            )
        if when_full not in get_args(WhenFull):
            raise checks.wrong("when_full", "'wait', 'skip' or 'replace'", when_full)
        others = [one for one in self._plan.limits or () if one["limit"]["name"] != limit.name]
        if when_full != "wait" and limit.concurrency is None:
            raise DefinitionError(
                f"when_full={when_full!r} is about a run that holds a slot, so the limit {limit.name!r} "
                "needs a concurrency."
            )
        if when_full != "wait" and any(one["when_full"] != "wait" for one in others):
            message = f"Only one limit of {self._plan.name!r} can skip or replace. Let {limit.name!r} wait."
            raise DefinitionError(message)
        self._registry.declare([limit])
        return self._with(limits=[*others, {"limit": to_document(limit), "when_full": when_full}])

    # Options

    def on_queue(self, queue: str) -> Self:
        """Send the run's tasks to this Celery queue, unless a handler names its own."""
        return self._with(queue=checks.name("queue", queue))

    def with_priority(self, priority: Priority | PriorityName) -> Self:
        """Give the run's tasks this priority, unless a handler has its own."""
        return self._with(priority=checks.choice("priority", priority, Priority).value)

    def inline(self, seconds: Seconds = 1) -> Self:
        """For this long, the worker that finishes a step runs the next in the same task. 0 turns it off.

        A pause, a cancel, a deadline or a warm shutdown takes effect at the next step. These always get a new
        task: a step with another queue or priority, one under a limit, a further attempt, a delay, a branch,
        a join, a compensation and a hook. Flower and Celery's task signals see only the task, which has the
        name of its first step. To act around every handler, use middleware.
        """
        return self._with(inline_seconds=checks.seconds("inline", seconds))

    def search_by(self, *paths: str | tuple[str, ...]) -> Self:
        """Index the text or the integer at each of these paths, for ``list_workflows(where=...)``.

        It takes up to 20. A path is a key, or a tuple of nested keys. A UUID is found by its text too.
        """
        new = [checks.path("A path to search by", one) for one in paths]
        listed = [*(self._plan.search_paths or ()), *new]
        unique = [list(path) for path in dict.fromkeys(map(tuple, listed))]
        if not paths or len(unique) > _MOST_SEARCH_PATHS:
            raise checks.wrong("search_by's paths", f"1 to {_MOST_SEARCH_PATHS} state keys or tuples", paths)
        return self._with(search_paths=unique)

    def max_attempts(self, n: int) -> Self:
        """Give each handler ``n`` attempts, unless it sets its own ``max_attempts``."""
        return self._with(max_attempts=checks.count("max_attempts", n))

    def version(self, label: str) -> Self:
        """Label the definition. Its runs show the label as ``definition_version``."""
        return self._with(version=checks.name("version", label))
