"""What every part of ``Queuety`` rests on: its engine, and the ways into the write path."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

from celery import Celery
from sqlalchemy import URL, Connection, Engine

from ..definition import Definition
from ..engine import launch, other_code
from ..engine.core import Engine as WorkflowEngine
from ..engine.templates import Own
from ..engine.transaction import Change, Transaction, not_found
from ..errors import QueuetyError
from ..handlers.registry import SHARED, Registry
from ..inspection.inspector import Inspector
from ..operations import held_signals
from ..store.queries import catalog
from ..transport.run_headers import RunHeaders
from ..transport.runtime import Runtime
from ..values import checks
from ..values.state import Entries
from ..worker.shared_transaction import SharedTransaction

T = TypeVar("T")

Apart = Literal[False] | None
"""The ``connection`` of a call that joins only a framework's transaction, and with False not even that."""

EVERY_RUN = 0
"""In place of the id of the run that a call waits for."""

_CATALOG_SECONDS = 5


class Framework(Protocol):
    """What a web framework changes about every call. Django's app config installs one."""

    def prepare(self, client: "Client") -> None:
        """Before each call. Under the framework's test runner, it gives the client a test engine."""

    def fill_kit(self, client: "Client", db: Connection) -> None:
        """Give a new test kit's database the runs that the test has so far."""

    def refuse_in_tests(self) -> None:
        """Before anything reaches the real database or broker."""

    def joining(self, client: "Client", engine: WorkflowEngine) -> WorkflowEngine:
        """The engine as it reads and writes inside the caller's transaction, if there is one."""

    def write(self, client: "Client", engine: WorkflowEngine, call: "Write[T]") -> T: ...

    def require_free(self, client: "Client", engine: WorkflowEngine, run_id: int | None) -> None:
        """Refuse to wait for this run, or with None to commit, if the caller's transaction holds that up."""

    def begin_step(self, client: "Client", engine: WorkflowEngine) -> SharedTransaction: ...


@dataclass(frozen=True)
class Write(Generic[T]):
    work: Callable[[Transaction], T]
    connection: Any
    """None joins the framework's transaction, and False never does."""
    repeatable: bool
    is_whole: bool
    """See ``Engine.write``."""

    def on(self, engine: WorkflowEngine, connection: Any = None) -> T:
        return engine.write(
            self.work, connection=connection, repeatable=self.repeatable, is_whole=self.is_whole
        )


class Client:
    _framework: ClassVar[Framework | None] = None

    def __init__(self, app: Celery, url: str | URL | Engine | None) -> None:
        self.app = app
        self._url = url
        self._registry = Registry(SHARED)
        self._own_templates: dict[str, Own] = {}
        self._validators: dict[str, Callable[[Entries], Entries]] = {}
        self._run_headers = RunHeaders(app)
        self._built: list[Runtime] = []
        self._test_engine: WorkflowEngine | None = None
        self._guard: Callable[[Change], None] | None = None
        """Called with each run that a call changes, under its lock. It raises to refuse the call."""
        self._published: tuple[float, dict[str, catalog.Entry]] = -math.inf, {}
        """When the handlers of other processes were last read, and those."""

    def _runtime(self) -> Runtime:
        # No lock, which a fork could inherit: if two threads race, both use the first.
        if not self._built:
            if self._framework:
                self._framework.refuse_in_tests()
            runtime = Runtime(self.app, self._url, self._registry)
            self._adopt(runtime.engine)
            self._built.append(runtime)
        return self._built[0]

    def _adopt(self, engine: WorkflowEngine) -> None:
        engine.context.templates.own, engine.context.templates.validators = (
            self._own_templates,
            self._validators,
        )
        engine.begin_step = lambda: self._framework and self._framework.begin_step(self, engine)

    @property
    def _own_engine(self) -> WorkflowEngine:
        """It uses its own connections."""
        if self._framework:
            self._framework.prepare(self)
        return self._test_engine or self._runtime().engine

    @property
    def _engine(self) -> WorkflowEngine:
        return self._framework.joining(self, self._own_engine) if self._framework else self._own_engine

    def _engine_apart(self, awaited: int | None = None) -> WorkflowEngine:
        """For a call that commits by itself, or that waits for a run."""
        engine = self._own_engine
        if self._framework:
            self._framework.require_free(self, engine, awaited)
        return engine

    @property
    def _inspector(self) -> Inspector:
        return self._inspector_of(self._engine)

    def _inspector_of(self, engine: WorkflowEngine) -> Inspector:
        return Inspector(engine, self.app.conf.task_default_queue, simulated=bool(self._test_engine))

    def _routes_for(self, definition: Definition, *, is_published: bool = False) -> dict[str, dict[str, Any]]:
        """The database is asked only about handlers that this process lacks, and not at every dispatch."""
        routes, engine = launch.routes_for(definition, self._registry), self._own_engine
        others = [name for name in definition.handlers if is_published or self._registry.get(name) is None]
        if not others or engine is self._test_engine:
            return routes
        if time.monotonic() - self._published[0] > _CATALOG_SECONDS:
            self._published = time.monotonic(), engine.database.run(catalog.handlers)
        return {**routes, **other_code.routes(others, self._published[1], engine.context.code_base)}

    def _write(
        self,
        work: Callable[[Transaction], T],
        connection: Any,
        *,
        repeatable: bool = True,
        is_whole: bool = False,
    ) -> T:
        engine, call = self._own_engine, Write(work, connection, repeatable, is_whole)
        if engine is not self._test_engine:
            self._runtime().refuse_late_keys()
        if self._framework:
            return self._framework.write(self, engine, call)
        if not hasattr(connection, "in_atomic_block"):
            return call.on(engine, None if connection is False else connection)
        if engine is self._test_engine:
            return call.on(engine)
        from ..store.db.django import joined

        with joined(connection) as db:
            return call.on(engine, db)

    def _change(
        self,
        id: int,
        operation: Callable[[Change], T],
        connection: Any = None,
        *,
        repeatable: bool = False,
        is_whole: bool = False,
    ) -> T:
        def work(tx: Transaction) -> T:
            change = tx.lock(as_run_id(id))
            if self._guard:
                self._guard(change)
            return operation(change)

        return self._write(work, connection, repeatable=repeatable, is_whole=is_whole)


def as_run_id(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 2**63:
        raise not_found(value)
    return value


def as_timeout(timeout: checks.Seconds | None) -> float | None:
    return None if timeout is None else checks.seconds("timeout", timeout, error=QueuetyError)


def as_run_key(name: str, key: str) -> held_signals.RunKey:
    name, key = checks.name("name", name, QueuetyError), checks.key("key", key, QueuetyError)
    return held_signals.RunKey.of(name, key)
