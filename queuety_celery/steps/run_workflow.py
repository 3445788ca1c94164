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
    compensate: bool | None = False
    """With None, the child is undone unless the step has a compensation of its own."""

    def nested(self) -> Mapping[str, Any]:
        return self.workflow

    @property
    def undoes_child(self) -> bool:
        return self.compensation is None if self.compensate is None else self.compensate

    def enter(self, run: RunView) -> RunChild:
        return RunChild(is_part=self.undoes_child)

    def finish(self, run: RunView, value: State) -> Advance:
        before = run.state.entries
        changed = {key: entry for key, entry in value.entries.items() if entry != before.get(key)}
        return Advance({key: value.text(entry) for key, entry in changed.items()})
