"""``parallel``: run several handlers on the same state, and merge their outputs in declared order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import DefinitionError
from ..values import codec
from ..values.state import Entries, public_entries
from .base import RunView, Step
from .outcomes import Advance, FanOut


@dataclass(frozen=True, kw_only=True)
class Parallel(Step):
    kind = "parallel"

    branches: Sequence[str | Mapping[str, Any]]
    """Each is the name of a handler, or the definition of a leg."""

    def __post_init__(self) -> None:
        if not self.branches:
            raise DefinitionError("parallel() needs at least one handler.")

    def handlers(self) -> list[str]:
        return [branch for branch in self.branches if isinstance(branch, str)]

    def legs(self) -> dict[int, Mapping[str, Any]]:
        return {place: branch for place, branch in enumerate(self.branches) if not isinstance(branch, str)}

    def enter(self, run: RunView) -> FanOut:
        return FanOut(
            [one if isinstance(one, str) else None for one in self.branches], needed=len(self.branches)
        )

    def branch_output(self, value: Any) -> str:
        return codec.dump_json(public_entries(value, "output"))

    def shown_branch_output(self, output: str) -> Any:
        return {key: codec.decode(text) for key, text in codec.load_json(output).items()}

    def finish(self, run: RunView, value: Any) -> Advance:
        return Advance(self.output_so_far(run))

    def output_so_far(self, run: RunView) -> Entries:
        merged: dict[str, str] = {}
        for branch in run.branches():
            if branch.output is not None:
                merged.update(codec.load_json(branch.output))
        return merged
