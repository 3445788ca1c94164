"""A caller's wait for a run, as a series of looks. ``queuety.aio`` takes the same looks."""

import time
from typing import Generic, TypeVar

from ..engine.core import Engine
from ..engine.transaction import not_found
from ..errors import DatabaseUnavailable, InvalidTransition
from ..model import LIVE, WorkflowState, WorkflowStatus
from ..store.queries import runs, timeline
from . import reading

T = TypeVar("T")

EAGER_SECONDS = 0.02
_PASSED = ("step_completed", "step_skipped")


class Wait(Generic[T]):
    longest_pause = EAGER_SECONDS

    def __init__(self, engine: Engine, run_id: int) -> None:
        self.engine = engine
        self.run_id = run_id
        self.has_begun = False

    def look(self) -> T | None:
        try:
            found, self.has_begun = self._look(), True
        except DatabaseUnavailable:
            # Runs outlive an outage, so a wait that has begun does too.
            if not self.has_begun:
                raise
            return None
        return found

    def _look(self) -> T | None:
        raise NotImplementedError

    def give_up(self, timeout: float) -> T:
        """Raises ``TimeoutError``, unless the answer has come at the last moment."""
        raise NotImplementedError

    def until_answered(self, timeout: float | None) -> T:
        started, has_waited = time.monotonic(), False
        while (found := self.look()) is None:
            # It waits at least once, however slow the first look was: that is when a test kit does the work.
            waited, has_waited = time.monotonic() - started if has_waited else 0, True
            if timeout is not None and waited >= timeout:
                return self.give_up(timeout)
            pause = min(max(waited / 20, 0.002), self.longest_pause)
            self.engine.wait(pause if timeout is None else min(pause, timeout - waited))
        return found


def _is_over(status: WorkflowStatus, compensation: str | None) -> bool:
    return status not in LIVE and compensation != "running"


class ForEnd(Wait[WorkflowState]):
    longest_pause = 0.25
    _doing = "not finished"

    def _look(self) -> WorkflowState | None:
        if (seen := self.engine.database.run(lambda db: runs.status_of(db, self.run_id))) is None:
            raise not_found(self.run_id)
        self._doing = f"{seen[0]}, and compensating" if seen[1] == "running" else str(seen[0])
        if not _is_over(*seen):
            return None
        state = reading.of_run(self.engine, self.run_id)
        return state if _is_over(state.status, state.compensation) else None

    def give_up(self, timeout: float) -> WorkflowState:
        raise TimeoutError(f"Workflow {self.run_id} is still {self._doing} after {timeout:g} s.")


class ForStep(Wait[WorkflowState]):
    """It goes by events, so it also sees a step that the run has passed just before a restart."""

    def __init__(self, engine: Engine, run_id: int, step: int | str) -> None:
        super().__init__(engine, run_id)
        self._step = step
        self._seen: int | None = None
        self._has_passed = False

    def _look(self) -> WorkflowState | None:
        view = self.engine.view(self.run_id)
        run, definition = view.run, view.definition
        if self._seen is None:
            self._step, self._seen = definition.steps[view.step_index(self._step)].name, run.round.first_event
        self._where = f"{run.status} at step {definition.step_names[run.step]!r}"
        if self._seen < run.events:
            kinds, place = [*_PASSED, "rewound"], definition.index_of.get(str(self._step), 0)
            for event in view.query(lambda db: timeline.read(db, run.id, only=kinds, after=self._seen)):
                if event.kind in _PASSED:
                    self._has_passed |= event.details["step_name"] == self._step
                elif not self.has_begun and (back_to := event.details.get("step_index")) is not None:
                    self._has_passed &= not definition.layout.precedes(back_to, place)
            self._seen = run.events
        if self._has_passed:
            return reading.of_run(self.engine, run.id)
        if not run.live:
            why = f": {run.error}" if run.error else "."
            raise InvalidTransition(
                f"Workflow {run.id} is {run.status}, and has not completed step {self._step!r}{why}"
            )
        return None

    def give_up(self, timeout: float) -> WorkflowState:
        raise TimeoutError(
            f"Workflow {self.run_id} has not completed step {self._step!r} after {timeout:g} s. It is "
            f"{self._where}."
        )
