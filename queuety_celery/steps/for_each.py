"""``for_each``: a branch for each item of a list in the state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import DefinitionError, InvalidPayload
from ..model import ForEachMode
from ..values import checks, codec
from ..values.state import Entries, State, public_entries
from .base import RunView, Step, check_quorum
from .outcomes import Advance, Fail, FanOut


@dataclass(frozen=True, kw_only=True)
class ForEach(Step):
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
    reducer: str | None = None
    max_concurrency: int | None = None
    keep_results: bool = True
    batch_size: int = 1

    def __post_init__(self) -> None:
        checks.state_key("items_key", self.items_key)
        checks.state_key("result_key", self.aggregate_key)
        checks.state_key("item_key", self.item_key)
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

    def format(self) -> int:
        return 2 if self.batch_size > 1 else super().format()

    @property
    def aggregate_key(self) -> str:
        return f"{self.name}_results" if self.result_key is None else self.result_key

    def handlers(self) -> list[str]:
        return [handler for handler in (self.handler, self.reducer) if isinstance(handler, str)]

    def legs(self) -> dict[int, Mapping[str, Any]]:
        return {} if isinstance(self.handler, str) else {0: self.handler}

    def leg_state(self, state: State, item: str | None) -> State:
        return state.without([self.items_key]).merged({self.item_key: str(item)})

    def enter(self, run: RunView) -> FanOut | Fail:
        items = self.items(run, self.items_key)
        if isinstance(items, Fail):
            return items
        needed = {
            ForEachMode.ALL: len(items),
            ForEachMode.ALL_SETTLED: None,
            ForEachMode.FIRST_SUCCESS: 1,
            ForEachMode.QUORUM: self.quorum,
        }[ForEachMode(self.mode)]
        if needed is not None and needed > len(items):
            return Fail(
                f"OutOfReach: step {self.name!r} is in {self.mode} mode and needs {needed} to succeed, "
                f"but state[{self.items_key!r}] has {len(items)} items."
            )
        encoded = [codec.encode(item) for item in items]
        return FanOut(
            [self.handler if isinstance(self.handler, str) else None],
            needed,
            encoded,
            self.max_concurrency,
            self.reducer,
            self.batch_size,
        )

    def arguments(self, run: RunView) -> tuple[Any, ...]:
        return (self._aggregate(run),)

    def finish(self, run: RunView, value: Any) -> Advance:
        reduced = Advance.returning(value)
        if self.aggregate_key in reduced.output:
            return reduced
        try:
            aggregate = self._aggregate(run, with_results=self.keep_results)
            stored = public_entries({self.aggregate_key: aggregate}, "state")
        except InvalidPayload as error:
            raise InvalidPayload(
                f"{error} With keep_results=False, only a reducer sees the results."
            ) from None
        return Advance({**stored, **reduced.output}, reduced.goto)

    def output_so_far(self, run: RunView) -> Entries:
        # An undo needs every result, whatever the state would have had room for.
        return {self.aggregate_key: codec.encode_trusted(self._aggregate(run))}

    def _aggregate(self, run: RunView, *, with_results: bool = True) -> dict[str, Any]:
        succeeded = [branch for branch in run.branches() if branch.output is not None]
        failed = [branch for branch in run.branches() if branch.error is not None]
        results = [
            {"index": b.position, "item": codec.decode(b.item), "output": codec.decode(b.output)}
            for b in (succeeded if with_results else succeeded[:1])
        ]
        return {
            "mode": self.mode,
            "quorum": self.quorum,
            "total": run.branch_count,
            "succeeded": len(succeeded),
            "failed": len(failed),
            "winner": dict(results[0]) if results else None,
            **({"results": results} if with_results else {}),
            "failures": [
                {"index": b.position, "item": codec.decode(b.item), "error_message": b.error} for b in failed
            ],
        }
