"""The fluent, immutable way to describe a workflow."""

from collections.abc import Mapping
from typing import Any

from typing_extensions import Self

from ..values import checks
from .options import Options
from .routes import Routes
from .signals import SignalSteps
from .work import WorkSteps
from .workflows import WorkflowSteps


class WorkflowBuilder(WorkSteps, SignalSteps, WorkflowSteps, Routes, Options):
    """Made by ``Queuety.workflow(name)``. Every call returns a new builder and leaves this one as it was."""

    def idempotency_key(self, key: str) -> Self:
        """Dispatching this workflow again with the same key returns the first run's id."""
        keyed = type(self)(self._plan, self._registry, self._dispatch, checks.key("idempotency_key", key))
        keyed._built = self._built
        return keyed

    def dispatch(self, payload: Mapping[str, Any] | None = None, *, connection: Any = None) -> int:
        """Start a run and return its id. With ``connection``, it starts when that transaction commits."""
        return self._dispatch(self._definition(), payload, self._key, connection)
