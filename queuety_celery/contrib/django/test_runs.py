"""Under Django's test runner, runs live in a test kit, and roll back with Django's transactions."""

import atexit
import secrets
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from django.db import DEFAULT_DB_ALIAS, connections
from sqlalchemy import Connection

from ...client import Queuety
from ...client.base import Client, Write
from ...engine.core import Engine
from . import blocks
from .steps import StepBlock, TransactionBeside

T = TypeVar("T")

# SQLite has one writer, so whatever a transactional handler asks of the kit goes through its connection.
_of_step: ContextVar[Connection | None] = ContextVar("queuety_kit_step", default=None)
_by_engine: "weakref.WeakKeyDictionary[Engine, KitRuns]" = weakref.WeakKeyDictionary()
_standing_in: list[Engine] = []


def is_testing() -> bool:
    """Django's runner and pytest-django both call ``setup_test_environment``, the latter only late."""
    utils = sys.modules.get("django.test.utils")
    return hasattr(getattr(utils, "_TestState", None), "saved_data") or "pytest_django.plugin" in sys.modules


def prepare(client: Client) -> None:
    if client._test_engine is None and is_testing():
        from ...testing import WorkflowKit

        assert isinstance(client, Queuety)
        atexit.register(WorkflowKit(client).__enter__().__exit__, None)
        _standing_in.append(client._own_engine)
    if client._test_engine is not None:
        of(client._test_engine).catch_up()


def carry_over(client: Client, db: Connection) -> None:
    """Give a new kit the runs that the test has made without one, since its rows have their ids."""
    if (outer := client._test_engine) is None or outer not in _standing_in:
        return
    try:
        connections[DEFAULT_DB_ALIAS].ensure_connection()
    except (AssertionError, RuntimeError):
        return  # a test that may not use the database has no such rows, and nothing has cleared older runs
    of(outer).catch_up()
    outer.database.run(lambda source: of(outer).log.copy(source, db))


def of(engine: Engine) -> "KitRuns":
    if engine not in _by_engine:
        _by_engine[engine] = KitRuns(engine)
    return _by_engine[engine]


def forget_runs(**_: Any) -> None:
    """A ``TransactionTestCase`` ends with a flush, which sends ``post_migrate``."""
    for engine in _standing_in:
        engine.database.transact(of(engine).log.empty)


class KitRuns:
    def __init__(self, engine: Engine) -> None:
        from ...testing import undo_log

        self.log = undo_log
        self._engine = weakref.proxy(engine)
        self._database = engine.database
        self._tests: list[tuple[Any, Any, str]] = []
        """The open blocks of a ``TestCase`` that have been seen, each with its connection and its label."""
        self._rolled_back: list[str] = []
        self._database.transact(undo_log.install)

    def run(self, work: Callable[[Connection], T]) -> T:
        return work(db) if (db := _of_step.get()) else self._database.run(work)

    def _transact(self, work: Callable[[Connection], T], *, repeatable: bool = True) -> T:
        if (db := _of_step.get()) is None:
            return self._database.transact(work)
        with db.begin_nested():
            return work(db)

    def catch_up(self) -> None:
        """Undo what Django has rolled back since the last call."""
        before = self._tests[-1:]
        while self._tests and self._tests[-1][1] not in self._tests[-1][0].atomic_blocks:
            self._rolled_back.append(self._tests.pop()[2])
        for django_db in connections.all(initialized_only=True):
            if found := blocks.of_tests(django_db):
                if not self._tests or self._tests[-1][1] is not found[-1]:
                    self._tests.append((django_db, found[-1], secrets.token_hex(8)))
                break
        if self._rolled_back:
            labels, self._rolled_back[:] = list(self._rolled_back), []
            self._transact(lambda db: self.log.undo(db, labels))
        if self._tests[-1:] != before:
            self._transact(lambda db: self.log.label(db, "test", self._tests[-1][2] if self._tests else None))

    def write(self, call: Write[T], changes: blocks.Changes | None = None) -> T:
        """Django tells of no rollback, but it drops the block's callbacks, and ``changes`` is one."""
        label = changes and secrets.token_hex(8)

        def transact(work: Callable[[Connection], T], *, repeatable: bool) -> T:
            def labelled(db: Connection) -> T:
                self.log.label(db, "block", label)
                result = work(db)
                self.log.label(db, "block", None)
                return result

            return self._transact(labelled)

        result: T = self._engine.write(call.work, transact=transact)
        if changes and label:
            changes.after_commit = weakref.finalize(changes, self._rolled_back.append, label).detach
        return result


class KitTransaction(TransactionBeside):
    """Django's block commits just before the step does in the kit's database."""

    def __init__(self, engine: Engine, django_db: Any) -> None:
        self._runs, block = of(engine), None
        # A test that may not use the database says so with these, and then the handler cannot use it either.
        with suppress(AssertionError, RuntimeError):
            block = django_db and StepBlock(django_db)
        super().__init__(engine.database, django_db, block=block)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        with super().guarded():
            token = _of_step.set(self.db)
            try:
                yield
                self._runs.catch_up()
            finally:
                _of_step.reset(token)

    def commit_after(self, work: Callable[[Connection], T], *, repeatable: bool) -> T:
        def then_djangos(db: Connection) -> T:
            result = work(db)
            if self._block:
                self._block.commit()
            return result

        return super().commit_after(then_djangos, repeatable=repeatable)
