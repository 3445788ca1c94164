"""The fluent, immutable way to describe a workflow."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import Self

from ..definition import Debounce
from ..errors import DefinitionError
from ..values import checks
from ..values.checks import Seconds
from .options import Options
from .routes import Routes
from .signals import SignalSteps
from .work import WorkSteps
from .workflows import WorkflowSteps


class WorkflowBuilder(WorkSteps, SignalSteps, WorkflowSteps, Routes, Options):
    """Made by ``Queuety.workflow(name)``. Every call returns a new builder and leaves this one as it was."""

    def idempotency_key(self, key: str) -> Self:
        """Dispatching this workflow again with the same key returns the first run's id."""
        return self._keyed(checks.key("idempotency_key", key))

    def debounce(self, key: str, seconds: Seconds, *, at_most: Seconds | None = None) -> Self:
        """Start ``seconds`` after the last dispatch with this key, and at most ``at_most`` after the first.

        Until then, dispatches return the same run's id and replace its payload.
        """
        longest = None if at_most is None else checks.seconds("at_most", at_most)
        return self._keyed(Debounce(checks.key("key", key), checks.seconds("seconds", seconds), longest))

    def _keyed(self, key: str | Debounce) -> Self:
        if self._key is not None and type(self._key) is not type(key):
            raise DefinitionError(
                "A dispatch cannot have both debounce() and an idempotency key: a debounced run stands for "
                "many dispatches, and can keep only one key. Leave one of them off."
            )
        keyed = type(self)(self._plan, self._registry, self._dispatch, key)
        keyed._built = self._built
        return keyed

    def dispatch(self, payload: Mapping[str, Any] | None = None, *, connection: Any = None) -> int:
        """Start a run and return its id. With ``connection``, it starts when that transaction commits."""
        return self._dispatch(self._definition(), payload, self._key, connection)
