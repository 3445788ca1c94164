"""What a builder's ``dispatch`` does: check the payloads, and store their runs."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

from .builder.base import Payload
from .definition import Debounce, Definition
from .engine.flow import launch
from .engine.operations import dispatching
from .engine.transaction.change import Transaction
from .errors import InvalidPayload
from .handlers.registry import Registry
from .values.state import Entries, public_entries, size_of

T = TypeVar("T")


class Write(Protocol):
    def __call__(self, work: Callable[[Transaction], T], connection: Any, /) -> T: ...


class Dispatcher:
    def __init__(self, registry: Registry, write: Write, require_workers: Callable[[], None]) -> None:
        self._registry = registry
        self._write = write
        self._require_workers = require_workers

    def one(
        self, definition: Definition, payload: Payload, key: str | Debounce | None, connection: Any
    ) -> int:
        routes = self._routes_if_sound(definition)
        entries = _entries(definition, payload, "payload")
        new = launch.Launch(definition, entries, routes, key if isinstance(key, str) else None)
        debounce = key if isinstance(key, Debounce) else None
        return self._write(lambda tx: dispatching.dispatch(tx, new, debounce), connection)

    def many(
        self, definition: Definition, payloads: Sequence[Payload], keys: Sequence[str | None], connection: Any
    ) -> list[int]:
        routes = self._routes_if_sound(definition)
        launches = [
            launch.Launch(definition, _entries(definition, payload, f"payloads[{index}]"), routes, key)
            for index, (payload, key) in enumerate(zip(payloads, keys, strict=True))
        ]
        return self._write(lambda tx: dispatching.dispatch_all(tx, launches), connection) if launches else []

    def _routes_if_sound(self, definition: Definition) -> dict[str, dict[str, Any]]:
        self._require_workers()
        if definition.limits_runs:
            dispatching.refuse_nested_limits(definition, self._registry)
        return launch.routes_for(definition, self._registry)


def _entries(definition: Definition, payload: Payload, what: str) -> Entries:
    entries = public_entries(payload, what)
    if (limit := definition.plan.max_state_bytes) and (size := size_of(entries)) > limit:
        named = "The payload" if what == "payload" else what
        raise InvalidPayload(f"{named} takes {size:,} bytes, and max_state_bytes is {limit:,}.")
    return entries
