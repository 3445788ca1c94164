"""``run_workflow``: a child that starts with this run's state and gives its final state back."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..values.state import State
from .base import RunView, Step
from .outcomes import Advance, RunChild


@dataclass(frozen=True, kw_only=True)
class RunWorkflow(Step):
    kind = "run_workflow"

    workflow: Mapping[str, Any]
    compensate: bool = False

    def format(self) -> int:
        return 2 if self.compensate else super().format()

    def undoes_child(self) -> bool:
        return self.compensate

    def nested(self) -> Mapping[str, Any]:
        return self.workflow

    def enter(self, run: RunView) -> RunChild:
        return RunChild()

    def runs_completed(self, run: RunView, states: Mapping[int, State]) -> Advance:
        (final,) = states.values()
        before = run.state.entries
        return Advance(
            {key: final.text(entry) for key, entry in final.entries.items() if entry != before.get(key)}
        )
