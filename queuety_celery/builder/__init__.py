"""The fluent, immutable way to describe a workflow."""

from collections.abc import Iterable, Iterator, Mapping
from operator import length_hint
from typing import Any

from typing_extensions import Self

from ..definition import Debounce, IdempotencyKey
from ..errors import DefinitionError, InvalidPayload
from ..values import checks
from ..values.checks import Seconds
from .base import Headers, Payload
from .options import Options
from .routes import Routes
from .signals import SignalSteps
from .work import WorkSteps
from .workflows import WorkflowSteps

MOST_AT_ONCE = 100_000


class WorkflowBuilder(WorkSteps, SignalSteps, WorkflowSteps, Routes, Options):
    """Made by ``Queuety.workflow(name)``. Every call returns a new builder and leaves this one as it was."""

    def idempotency_key(self, key: str, *, any_payload: bool = False) -> Self:
        """Dispatching this workflow again with the same key returns the first run's id.

        With another payload it raises ``IdempotencyConflict``, unless ``any_payload`` is true.
        """
        return self._keyed(IdempotencyKey(checks.key("idempotency_key", key), bool(any_payload)))

    def debounce(self, key: str, seconds: Seconds, *, at_most: Seconds | None = None) -> Self:
        """Start ``seconds`` after the last dispatch with this key, and at most ``at_most`` after the first.

        Until then, dispatches return the same run's id and replace its payload.
        """
        longest = None if at_most is None else checks.seconds("at_most", at_most)
        return self._keyed(Debounce(checks.key("key", key), checks.seconds("seconds", seconds), longest))

    def _keyed(self, key: IdempotencyKey | Debounce) -> Self:
        if self._key is not None and type(self._key) is not type(key):
            raise DefinitionError(
                "A dispatch cannot have both debounce() and an idempotency key: a debounced run stands for "
                "many dispatches, and can keep only one key. Leave one of them off."
            )
        keyed = type(self)(self._plan, self._registry, self._dispatch, key)
        if "_definition" in vars(self):  # so that a key for each dispatch does not build it each time
            keyed._definition = self._definition
        return keyed

    def dispatch(self, payload: Payload = None, *, connection: Any = None, headers: Headers = None) -> int:
        """Start a run and return its id. With ``connection``, it starts when that transaction commits."""
        return self._dispatch.one(self._definition, payload, self._key, headers, connection)

    def dispatch_many(
        self,
        payloads: Iterable[Payload],
        *,
        keys: Iterable[str | None] | None = None,
        any_payload: bool = False,
        connection: Any = None,
        headers: Headers = None,
    ) -> list[int]:
        """Start a run for each payload, all or none, and return their ids. ``keys`` are idempotency keys.

        It takes up to 100,000, and an error gives the position of a payload that is refused. A key may be
        None. A workflow that is debounced, or whose limit skips or replaces runs, is refused, because each of
        its dispatches depends on the one before.
        """
        definition = self._definition
        if isinstance(self._key, IdempotencyKey):
            raise DefinitionError(
                "The builder has an idempotency key, which all these runs would share. Pass them as keys=."
            )
        if self._key or definition.when_full.keys() - {"wait"}:
            raise DefinitionError(
                f"Workflow {definition.plan.name!r} is debounced, skipped or replaced, so each dispatch "
                "depends on the one before. Call dispatch() in a loop."
            )
        each_key = None if keys is None else _each_key(_each("keys", keys), bool(any_payload))
        return self._dispatch.many(definition, _each("payloads", payloads), each_key, headers, connection)


def _each(what: str, values: Iterable[Any]) -> Iterator[Any]:
    """They are taken one at a time, since a generator may fill and yield one dict again and again."""
    if isinstance(values, Mapping | set | frozenset | str | bytes) or not isinstance(values, Iterable):
        raise checks.wrong(what, "a list", type(values), InvalidPayload)
    too_many = InvalidPayload(
        f"dispatch_many takes at most {MOST_AT_ONCE:,} {what}. Call it once for each part."
    )
    if length_hint(values) > MOST_AT_ONCE:
        raise too_many
    for count, value in enumerate(values):
        if count == MOST_AT_ONCE:
            raise too_many
        yield value


def _each_key(keys: Iterable[Any], any_payload: bool) -> Iterator[IdempotencyKey | None]:
    for at, key in enumerate(keys):
        yield None if key is None else IdempotencyKey(checks.key(f"keys[{at}]", key), any_payload)
