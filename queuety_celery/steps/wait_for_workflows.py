"""Waiting for other runs: by their ids, by a state key that holds the ids, or by their group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import DefinitionError
from ..failure import Failure, FailureKind
from ..model import WaitMode
from ..values import checks, codec
from ..values.state import Entry, State, size_of
from .base import RunView, Step, check_quorum
from .outcomes import Advance, AwaitRuns
from .start_workflows import StartWorkflows
from .waiting import Waiting


def _as_id(value: Any) -> int | None:
    # Text too, since results are stored under str(id).
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20:
        value = int(value)
    return value if isinstance(value, int) and not isinstance(value, bool) and 0 < value < 2**63 else None


@dataclass(frozen=True, kw_only=True)
class WaitForWorkflows(Waiting):
    kind = "workflows"

    ids: Sequence[int] | None = None
    ids_key: str | None = None
    group_key: str | None = None
    single: bool = False
    mode: str = "all"
    quorum: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_quorum(self.mode, self.quorum)
        if self.ids_key is not None:
            checks.state_key("The key that holds the ids", self.ids_key)
        elif self.ids is None:
            checks.name("group_key", self.group_key)
        elif None in map(_as_id, self.ids):
            raise checks.wrong("The workflows to wait for", "ids, or a state key that holds them", self.ids)

    def check_among(self, steps: Sequence[Step]) -> None:
        super().check_among(steps)
        groups = {step.group_key for step in steps if isinstance(step, StartWorkflows)}
        if self.group_key and self.group_key not in groups:
            raise DefinitionError(
                f"Step {self.name!r} waits for the group {self.group_key!r}, which no step starts. "
                f"Add start_workflows(..., group_key={self.group_key!r})."
            )

    def enter(self, run: RunView) -> AwaitRuns | Failure:
        ids = self._ids(run)
        if isinstance(ids, Failure):
            return ids
        needed = {WaitMode.ALL: len(ids), WaitMode.ANY: 1}.get(WaitMode(self.mode), self.quorum or 0)
        details = {"result_key": self.result_key, "quorum": self.quorum, "group_key": self.group_key}
        return AwaitRuns(
            ids=ids, needed=needed, group=self.group_key, mode=self.mode, details=details, **self.timing()
        )

    def _ids(self, run: RunView) -> list[int] | Failure:
        given: Any = self.ids
        if self.group_key:
            given = run.group(self.group_key)
            if given is None:
                message = f"step {self.title!r} came before the group {self.group_key!r} began."
                return Failure(FailureKind.INVALID_STATE, message)
        expected = "a workflow id" if self.single else "a list of workflow ids"
        if self.ids_key:
            if self.ids_key not in run.state:
                return self.lacks(self.ids_key, expected)
            given = run.state.get(self.ids_key)
        listed = given if isinstance(given, list) and not (self.single and self.ids_key) else [given]
        ids = [run_id for value in listed if (run_id := _as_id(value))]
        if len(ids) < len(listed):
            return self.misfit(str(self.ids_key), given, expected)
        return list(dict.fromkeys(ids))

    def finish(self, run: RunView, value: Mapping[int, State]) -> Advance | Failure:
        if not self.result_key:
            texts: dict[str, str] = {}  # runs that were started together share their long values

            def text_of(state: State, entry: Entry) -> str:
                if not isinstance(entry, str) and entry[0] not in texts:
                    texts[entry[0]] = state.text(entry)
                return entry if isinstance(entry, str) else texts[entry[0]]

            sources = {
                f"workflow {run_id}": {key: text_of(state, entry) for key, entry in state.entries.items()}
                for run_id, state in value.items()
            }
            return self.merged(run, sources)
        if (size := sum(size_of(state.entries) for state in value.values())) > codec.MAX_BYTES:
            raise codec.too_large(f"state[{self.result_key!r}]", size, at_least=True)
        by_id = {str(run_id): state.to_dict() for run_id, state in value.items()}
        return self.stored(next(iter(by_id.values())) if self.single else by_id)
