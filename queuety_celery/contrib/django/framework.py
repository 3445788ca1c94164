"""How calls on ``Queuety`` behave in a Django project: inside ``atomic()`` they join it."""

from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from django.db import connections
from sqlalchemy import Connection

from ...client.base import EVERY_RUN, Client, Write
from ...engine.core import Engine
from ...engine.transaction import Transaction
from ...errors import QueuetyError, SetupError
from ...store.db.database import Database
from ...store.db.django import joined
from ...worker.shared_transaction import SharedTransaction
from . import aliases, blocks, steps, test_runs

T = TypeVar("T")


class DjangoFramework:
    def prepare(self, client: Client) -> None:
        test_runs.prepare(client)

    def fill_kit(self, client: Client, db: Connection) -> None:
        test_runs.carry_over(client, db)

    def refuse_in_tests(self) -> None:
        if test_runs.is_testing():
            raise SetupError(
                "Under Django's test runner, nothing may reach the real database or broker. Run workflows "
                "with queuety_celery.testing.WorkflowKit."
            )

    def _block(self, client: Client) -> Any:
        """The connection to the workflows' database that is in a block, if there is one."""
        ours = aliases.of_workflows(client) if (opened := blocks.opened()) else []
        return next((one for alias in ours for one in opened if one.alias == alias), None)

    def joining(self, client: Client, engine: Engine) -> Engine:
        if (django_db := self._block(client)) is None:
            return engine
        database = engine.database
        run = (
            test_runs.of(engine).run if engine is client._test_engine else partial(_read, database, django_db)
        )
        inside, reader = copy(engine), copy(database)
        vars(reader)["run"] = run
        inside.database = reader
        return inside

    def write(self, client: Client, engine: Engine, call: Write[T]) -> T:
        given = call.connection
        if given is None and (given := self._block(client)) is None and (elsewhere := blocks.opened()):
            raise SetupError(
                f"This call is inside atomic() on the database {elsewhere[0].alias!r}, and cannot roll back "
                "with it, since workflows are stored in another. Make the call in transaction.on_commit(), "
                "or pass connection=False to let it commit by itself."
            )
        is_djangos = hasattr(given, "in_atomic_block")
        if given and not is_djangos:
            return call.on(engine, given)
        if not given or not (
            given.in_atomic_block or (engine is not client._test_engine and not given.get_autocommit())
        ):
            self.require_free(client, engine, None)
            return test_runs.of(engine).write(call) if engine is client._test_engine else call.on(engine)
        transactions: list[Transaction] = []

        def noting(tx: Transaction) -> T:
            transactions.append(tx)
            return call.work(tx)

        changes = blocks.Changes((), lambda: None)
        if engine is client._test_engine:
            result = test_runs.of(engine).write(replace(call, work=noting), changes)
        else:
            try:
                with joined(given) as db:
                    result = replace(call, work=noting).on(engine, db)
            finally:
                blocks.note_locks(given, [run_id for tx in transactions for run_id in tx.changes])
            changes.after_commit = partial(_after_commit, client, transactions[-1].after_commit)
        made = result if isinstance(result, list) else ()  # dispatch_many does not keep its runs in hand
        changes.run_ids = {*transactions[-1].changes, *made}
        if given.in_atomic_block:
            blocks.on_commit_first(given, changes)
        return result

    def require_free(self, client: Client, engine: Engine, run_id: int | None) -> None:
        for django_db in blocks.opened():
            changed = blocks.changed_runs(django_db)
            if run_id in changed or (changed and run_id == EVERY_RUN):
                raise SetupError(
                    f"The open atomic() block has changed workflow {run_id or min(changed)}, so no worker "
                    "can move it until the block commits. Wait for it after the block."
                )
            is_ours = engine is not client._test_engine and django_db.alias in aliases.of_workflows(client)
            if is_ours and blocks.holds_sqlites_lock(django_db):
                raise SetupError(
                    "The open atomic() block holds SQLite's only write lock, so this call would wait for "
                    "ever. Make the call after the block, or in transaction.on_commit()."
                )

    def begin_step(self, client: Client, engine: Engine) -> SharedTransaction:
        django_db = next((connections[alias] for alias in aliases.of_workflows(client)), None)
        if engine is client._test_engine:
            return test_runs.KitTransaction(engine, django_db)
        if django_db is None:
            return steps.TransactionBeside(engine.database, None)
        return steps.OrmTransaction(engine.database, django_db)


def _read(database: Database, django_db: Any, work: Callable[[Connection], T]) -> T:
    database.check_schema()
    with joined(django_db) as db:
        if db is None:  # the block has ended
            return database.run(work)
        if database.has_one_writer:
            database.pools.teach_clock(db)
        with database.using_keys():
            return work(db)


def _after_commit(client: Client, actions: list[Callable[[], None]]) -> None:
    """This saves waiting for the relay. Nothing depends on it, and it must not fail the request."""
    relay = client._runtime().relay
    with suppress(QueuetyError):
        for action in actions:
            action()
        if relay.ready():
            relay.send_due()
