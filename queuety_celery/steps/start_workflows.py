"""``start_workflows`` and ``start_agents``: an independent run for each item of a list."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..failure import Failure
from ..values import checks
from ..values.state import entries_of
from .base import RunView, Step
from .outcomes import Advance, StartRuns


@dataclass(frozen=True, kw_only=True)
class StartWorkflows(Step):
    kind = "start_workflows"

    items_key: str
    workflow: Mapping[str, Any]
    result_key: str
    payload_key: str
    inherit_state: bool = True
    group_key: str | None = None

    def __post_init__(self) -> None:
        checks.state_key("items_key", self.items_key)
        for option in ("result_key", "payload_key"):
            checks.result_key(option, getattr(self, option))
        if self.group_key is not None:
            checks.name("group_key", self.group_key)

    def nested(self) -> Mapping[str, Any]:
        return self.workflow

    def enter(self, run: RunView) -> StartRuns | Failure:
        items = self.items(run, self.items_key)
        if isinstance(items, Failure):
            return items
        shared = run.state.without([self.items_key, self.result_key]).entries if self.inherit_state else {}
        own = [entries_of(i if isinstance(i, dict) else {self.payload_key: i}, "payload") for i in items]
        return StartRuns(shared, own, self.group_key)

    def finish(self, run: RunView, value: Any) -> Advance:
        return Advance(entries_of({self.result_key: value}, "state"))
