"""``parallel``: run several handlers on the same state, and merge their outputs in declared order."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import DefinitionError
from ..failure import Failure
from ..values import codec
from ..values.state import Entries, output_entries
from . import merges
from .base import RunView
from .fan_out import FanOutStep
from .outcomes import Advance, FanOut


@dataclass(frozen=True, kw_only=True)
class Parallel(FanOutStep):
    kind = "parallel"

    branches: Sequence[str | Mapping[str, Any]]
    """Each is the name of a handler, or the definition of a leg."""
    overwrite: bool = True

    def __post_init__(self) -> None:
        if not self.branches:
            raise DefinitionError("parallel() needs at least one handler.")

    def work(self) -> Sequence[str | Mapping[str, Any]]:
        return self.branches

    def place_of(self, position: int) -> int:
        return position

    def enter(self, run: RunView) -> FanOut:
        return FanOut([None] * len(self.branches), needed=len(self.branches))

    def branch_output(self, value: Any, state: Container[str]) -> str:
        return codec.dump_json(output_entries(value, state))

    def shown_branch_output(self, output: str) -> Any:
        return {key: codec.decode(text) for key, text in codec.load_json(output).items()}

    def finish(self, run: RunView, value: Any) -> Advance | Failure:
        return self.clash(run) or Advance(self.output_so_far(run))

    def clash(self, run: RunView) -> Failure | None:
        if self.overwrite:
            return None
        outputs = {
            f"branch {one.position}": codec.load_json(one.output) for one in run.branches() if one.output
        }
        return merges.clash_between(self.title, outputs, "Have each branch return keys of its own")

    def output_so_far(self, run: RunView) -> Entries:
        merged: dict[str, str] = {}
        for branch in run.branches():
            if branch.output is not None:
                merged.update(codec.load_json(branch.output))
        return merged
