"""What a builder's ``dispatch`` does: check the payloads, gather the headers, and store the runs."""

from collections.abc import Sequence
from typing import Any

from .. import tracing
from ..builder.base import Headers, Payload
from ..definition import Debounce, Definition
from ..engine.flow import launch
from ..engine.operations import dispatching
from ..errors import InvalidPayload
from ..values import codec, headers, records
from ..values.state import Entries, public_entries, size_of
from .base import Client


class Dispatcher:
    def __init__(self, client: Client, state: type | None) -> None:
        """Every payload must fit the class ``state``."""
        self._client = client
        self._state = state

    def one(
        self,
        definition: Definition,
        payload: Payload,
        key: str | Debounce | None,
        given: Headers,
        connection: Any,
    ) -> int:
        routes, entries = self._routes_if_sound(definition), self._entries(definition, payload, "payload")
        stored = self._headers(definition, given)
        new = launch.Launch(definition, entries, routes, stored, key if isinstance(key, str) else None)
        debounce = key if isinstance(key, Debounce) else None
        return self._client._write(lambda tx: dispatching.dispatch(tx, new, debounce), connection)

    def many(
        self,
        definition: Definition,
        payloads: Sequence[Payload],
        keys: Sequence[str | None],
        given: Headers,
        connection: Any,
    ) -> list[int]:
        routes, stored = self._routes_if_sound(definition), self._headers(definition, given)
        launches = [
            launch.Launch(
                definition, self._entries(definition, payload, f"payloads[{index}]"), routes, stored, key
            )
            for index, (payload, key) in enumerate(zip(payloads, keys, strict=True))
        ]
        return (
            self._client._write(lambda tx: dispatching.dispatch_all(tx, launches), connection)
            if launches
            else []
        )

    def _routes_if_sound(self, definition: Definition) -> dict[str, dict[str, Any]]:
        client = self._client
        if client._test_engine is None:
            client._runtime().relay.host.refuse_eager()
        if definition.limits_runs:
            dispatching.refuse_nested_limits(definition, client._registry)
        return launch.routes_for(definition, client._registry)

    def _headers(self, definition: Definition, given: Headers) -> str:
        of_host = self._client._run_headers
        own = {} if given is None else headers.check(given)
        of_host.refuse_reserved(own)
        return headers.encode({**of_host.of_receivers(), **tracing.headers(definition.plan.name), **own})

    def _entries(self, definition: Definition, payload: Payload, what: str) -> Entries:
        entries, named = public_entries(payload, what), "The payload" if what == "payload" else what
        if (limit := definition.plan.max_state_bytes) and (size := size_of(entries)) > limit:
            raise InvalidPayload(f"{named} takes {size:,} bytes, and max_state_bytes is {limit:,}.")
        if self._state is not None:
            try:  # as a handler will get it
                records.from_state(self._state, {key: codec.decode(text) for key, text in entries.items()})
            except records.Mismatch as problem:
                raise InvalidPayload(
                    f"{named} does not fit {self._state.__name__}: {problem}."
                ) from problem.__cause__
        return entries
