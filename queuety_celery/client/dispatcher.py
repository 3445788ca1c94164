"""What a builder's ``dispatch`` does: check the payloads, gather the headers, and store the runs."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from .. import tracing
from ..builder import WorkflowBuilder
from ..builder.base import Headers, Key, Keys, Payload
from ..definition import Debounce, Definition, IdempotencyKey
from ..engine import launch, limits
from ..errors import InvalidPayload
from ..operations import dispatching
from ..values import codec, headers, records, typed_payloads
from ..values.state import Entries, entries_of, size_of
from .base import Client


class Dispatcher:
    def __init__(self, client: Client, state: type | None, queue: str | None = None) -> None:
        """Every payload must fit the class ``state``. ``queue`` is that of a published workflow."""
        self._client = client
        self._state = state
        self.is_typed = state is not None
        self._queue = queue

    @staticmethod
    def of(builder: WorkflowBuilder) -> "Dispatcher":
        """That of a builder which has its ``Queuety``."""
        assert isinstance(builder._dispatch, Dispatcher)
        return builder._dispatch

    @property
    def queue(self) -> str:
        return self._queue or self._client._own_engine.context.code_base.default_queue

    def through(self, client: Any) -> "Dispatcher":
        return self

    def one(self, definition: Definition, payload: Payload, key: Key, given: Headers, db: Any) -> int:
        routes, stored = (
            self.checked_routes(definition),
            self.headers(given, tracing.headers(definition.plan.name)),
        )
        new = self._launch(
            definition, payload, "payload", routes, stored, key if isinstance(key, IdempotencyKey) else None
        )
        debounce = key if isinstance(key, Debounce) else None
        return self._client._write(lambda tx: dispatching.dispatch(tx, new, debounce), db)

    def many(
        self, definition: Definition, payloads: Iterable[Payload], keys: Keys, given: Headers, db: Any
    ) -> list[int]:
        routes, stored = (
            self.checked_routes(definition),
            self.headers(given, tracing.headers(definition.plan.name)),
        )
        each_key, launches, key_count = iter(keys or ()), [], 0
        for index, payload in enumerate(payloads):
            key = list(islice(each_key, 1))
            key_count += len(key)
            launches.append(self._launch(definition, payload, f"payloads[{index}]", routes, stored, *key))
        if keys is not None and (key_count := key_count + sum(1 for _ in each_key)) != len(launches):
            raise InvalidPayload(
                f"There are {len(launches):,} payloads and {key_count:,} keys. Give one for each."
            )
        if not launches:
            return []
        return self._client._write(lambda tx: dispatching.dispatch_all(tx, launches), db)

    def _launch(
        self,
        definition: Definition,
        payload: Payload,
        what: str,
        routes: dict[str, dict[str, Any]],
        run_headers: str,
        key: IdempotencyKey | None = None,
    ) -> launch.Launch:
        given = entries_of(payload, what)
        entries = self.validated(given, what)
        if (limit := definition.plan.max_state_bytes) and (size := size_of(entries)) > limit:
            raise InvalidPayload(f"{_named(what)} takes {size:,} bytes, and max_state_bytes is {limit:,}.")
        new = launch.Launch(
            definition, entries, routes, run_headers, key.text if key else None, queue=self.queue
        )
        if type(payload) is not dict:
            new.replaceable = records.defaulted_keys(payload)
        if entries is not given:
            new.replaceable += [name for name in entries if name not in given]
        if key:
            new.payload_digest, new.takes_any_payload = codec.digest_as_given(payload or {}), key.any_payload
        return new

    def checked_routes(self, definition: Definition) -> dict[str, dict[str, Any]]:
        client = self._client
        if client._own_engine is not client._test_engine:
            client._runtime().relay.host.refuse_eager()
        if definition.limits_runs:
            limits.refuse_nesting(definition, client._registry)
        return client._routes_for(definition, is_published=self._queue is not None)

    def headers(self, given: Headers, traced: Mapping[str, Any]) -> str:
        of_host = self._client._run_headers
        if given is not None:
            of_host.refuse_reserved(headers.check(given))
        every = {**of_host.of_receivers(), **traced, **(given or {})}
        if not every:
            return headers.NONE
        text = headers.encode(headers.fitting(every, tracing.HEADERS_TO_SPARE, keep=given or ()))
        return self._client._own_engine.database.seal_headers(text)

    def validated(self, entries: Entries, what: str = "payload") -> Entries:
        if self._state is None:
            return entries
        given = {key: codec.decode(str(text)) for key, text in entries.items()}
        try:
            return entries_of(typed_payloads.validated(self._state, given, what), what)
        except records.Mismatch as problem:
            message = f"{_named(what)} does not fit {self._state.__name__}: {problem}."
            raise InvalidPayload(message) from problem.__cause__


def _named(what: str) -> str:
    return "The payload" if what == "payload" else what
