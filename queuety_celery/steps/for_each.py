"""``for_each``: a branch for each item of a list in the state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import DefinitionError, InvalidPayload
from ..failure import Failure, FailureKind
from ..values import checks, codec
from ..values.state import NEXT_STEP, Entries, State, entries_of, misplaced_jump
from .base import Branch, RunView, check_quorum
from .fan_out import FanOutStep
from .outcomes import Advance, FanOut


@dataclass(frozen=True, kw_only=True)
class ForEach(FanOutStep):
    kind = "for_each"
    method = "reduce"
    branch_method = "handle_item"

    items_key: str
    handler: str | Mapping[str, Any]
    """Its name, or the definition of a leg."""
    item_key: str = "item"
    result_key: str | None = None
    mode: str = "all"
    quorum: int | None = None
    max_concurrency: int | None = None
    keep_results: bool = True
    batch_size: int = 1

    def __post_init__(self) -> None:
        checks.state_key("items_key", self.items_key)
        checks.result_key("result_key", self.aggregate_key)
        checks.result_key("item_key", self.item_key)
        if self.item_key != "item" and not self.legs():
            raise DefinitionError(
                f"Step {self.name!r} has an item_key, which only a leg uses. "
                "A handler gets its item as an argument."
            )
        check_quorum(self.mode, self.quorum)
        if self.max_concurrency is not None:
            checks.count("max_concurrency", self.max_concurrency)
        if checks.count("batch_size", self.batch_size) > 1 and self.legs():
            raise DefinitionError(
                f"Step {self.name!r} has a batch_size, but each of its legs is a run with tasks of its own. "
                "Leave it out, and use inline() on the leg to save tasks."
            )

    @property
    def aggregate_key(self) -> str:
        return f"{self.name}_results" if self.result_key is None else self.result_key

    def work(self) -> Sequence[str | Mapping[str, Any]]:
        return [self.handler]

    def place_of(self, position: int) -> int:
        return 0

    def leg_state(self, state: State, item: str | None) -> State:
        return state.without([self.items_key]).merged({self.item_key: str(item)})

    def enter(self, run: RunView) -> FanOut | Failure:
        items = self.items(run, self.items_key)
        if isinstance(items, Failure):
            return items
        if any(isinstance(item, dict) and NEXT_STEP in item for item in items):
            raise misplaced_jump(f"an item of state[{self.items_key!r}]")
        by_mode = {"all": len(items), "all_settled": None, "first_success": 1, "quorum": self.quorum}
        needed = by_mode[self.mode]
        if needed is not None and needed > len(items):
            return Failure(
                FailureKind.OUT_OF_REACH,
                f"step {self.title!r} is in {self.mode} mode and needs {needed} to succeed, "
                f"but state[{self.items_key!r}] has {len(items)} items.",
            )
        return FanOut([codec.encode(item) for item in items], needed, self.max_concurrency, self.batch_size)

    def finish(self, run: RunView, value: Any) -> Advance:
        reduced = Advance.returning(value, run.state)
        if self.aggregate_key in reduced.output:
            return Advance(reduced.output, reduced.goto, replaces_aggregate=True)
        try:
            aggregate = self.aggregate(run, with_results=self.keep_results)
            stored = entries_of({self.aggregate_key: aggregate}, "state")
        except InvalidPayload as error:
            message = f"{error} With keep_results=False, only a reducer sees the results."
            raise InvalidPayload(message) from None
        return Advance({**stored, **reduced.output}, reduced.goto)

    def output_so_far(self, run: RunView) -> Entries:
        # An undo needs every result, whatever the state would have had room for.
        return {self.aggregate_key: codec.encode_trusted(self.aggregate(run))}

    def output_to_undo(self, run: RunView, outcome: Advance) -> Entries:
        is_whole = self.keep_results or outcome.replaces_aggregate
        return outcome.output if is_whole else {**outcome.output, **self.output_so_far(run)}

    def aggregate(self, run: RunView, *, with_results: bool = True) -> dict[str, Any]:
        succeeded = [branch for branch in run.branches() if branch.output is not None]
        failed = [branch for branch in run.branches() if branch.error is not None]
        results = [_result(branch) for branch in (succeeded if with_results else succeeded[:1])]
        in_doubt = [_failure(branch) for branch in run.strays() if branch.output is None]
        return {
            "mode": self.mode,
            "quorum": self.quorum,
            "total": run.branch_count,
            "succeeded": len(succeeded),
            "failed": len(failed),
            "winner": dict(results[0]) if results else None,
            **({"results": results} if with_results else {}),
            "failures": [_failure(branch) for branch in failed],
            **({"in_doubt": in_doubt} if in_doubt else {}),
        }


def with_strays(aggregate: Mapping[str, Any], strays: Sequence[Branch]) -> dict[str, Any]:
    """The aggregate as a compensation gets it, with all that has become known since the step ended."""
    late = [_result(branch) for branch in strays if branch.output is not None]
    results = sorted([*aggregate["results"], *late], key=lambda result: result["index"])
    in_doubt = [_failure(branch) for branch in strays if branch.output is None]
    return {**aggregate, "succeeded": len(results), "results": results, "in_doubt": in_doubt}


def _result(branch: Branch) -> dict[str, Any]:
    return {**_place(branch), "output": codec.decode(branch.output)}


def _failure(branch: Branch) -> dict[str, Any]:
    return {**_place(branch), "error_message": branch.error}


def _place(branch: Branch) -> dict[str, Any]:
    return {"index": branch.position, "item": branch.item and codec.decode(branch.item)}
