"""What every part of ``Queuety`` rests on: its engine, and the ways into the write path."""

from collections.abc import Callable
from typing import Any, TypeVar

from celery import Celery
from sqlalchemy import URL, Engine

from ..engine.core import Engine as WorkflowEngine
from ..engine.transaction import Change, Transaction, not_found
from ..errors import QueuetyError
from ..handlers.registry import Registry
from ..inspection.inspector import Inspector
from ..operations import held_signals
from ..transport.run_headers import RunHeaders
from ..transport.runtime import Runtime
from ..values import checks

T = TypeVar("T")


class Client:
    def __init__(self, app: Celery, url: str | URL | Engine | None) -> None:
        self.app = app
        self._url = url
        self._registry = Registry()
        self._run_headers = RunHeaders(app)
        self._built: list[Runtime] = []
        self._test_engine: WorkflowEngine | None = None
        self._guard: Callable[[Change], None] | None = None
        """Called with each run that a call changes, under its lock. It raises to refuse the call."""

    def _runtime(self) -> Runtime:
        # No lock, which a fork could inherit: if two threads race, both use the first.
        if not self._built:
            self._built.append(Runtime(self.app, self._url, self._registry))
        return self._built[0]

    @property
    def _engine(self) -> WorkflowEngine:
        return self._test_engine or self._runtime().engine

    @property
    def _inspector(self) -> Inspector:
        return Inspector(self._engine, self.app.conf.task_default_queue, simulated=bool(self._test_engine))

    def _write(self, work: Callable[[Transaction], T], connection: Any, *, repeatable: bool = True) -> T:
        if self._test_engine is None:
            self._runtime().refuse_late_keys()
        if not hasattr(connection, "in_atomic_block"):
            return self._engine.write(work, connection=connection, repeatable=repeatable)
        if self._test_engine is not None:
            return self._engine.write(work, repeatable=repeatable)
        from ..store.db.django import joined

        with joined(connection) as db:
            return self._engine.write(work, connection=db, repeatable=repeatable)

    def _change(
        self, id: int, operation: Callable[[Change], T], connection: Any = None, *, repeatable: bool = False
    ) -> T:
        def work(tx: Transaction) -> T:
            change = tx.lock(as_run_id(id))
            if self._guard:
                self._guard(change)
            return operation(change)

        return self._write(work, connection, repeatable=repeatable)


def as_run_id(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 2**63:
        raise not_found(value)
    return value


def as_run_key(name: str, key: str) -> held_signals.RunKey:
    name, key = checks.name("name", name, QueuetyError), checks.key("key", key, QueuetyError)
    return held_signals.RunKey.of(name, key)
