"""Transactional handlers. They write to the tables that test_transactional.py makes."""

import os
import signal
from contextlib import suppress

from sqlalchemy import event, text

from queuety_celery import PermanentError, step_context
from tests.support.effects import EffectLog
from tests.support.inside import perform, record, site_directory
from tests.support.registration import handler

transactional = handler(transactional=True, backoff=[0.05])


def write(entry, db=None):
    context = step_context()
    row = {"run": context.workflow_id, "entry": entry, "attempt": context.attempt}
    (db or context.connection).execute(text("INSERT INTO ledger VALUES (:run, :entry, :attempt)"), row)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def book(entry, state):
    context = step_context()
    record(entry)
    point = state.get("die", {}).get(entry) if context.attempt == 1 else None
    if point == "before the write":
        die()
    write(entry)
    if point == "after the write":
        die()
    if point == "before the commit":
        event.listen(context.connection, "commit", die)
    if point == "after the commit":
        event.listen(context.connection.engine, "checkin", die)
    if context.attempt <= state.get("failures", {}).get(entry, 0):
        raise ConnectionError(f"{entry} failed")


@transactional
def debit(state):
    book("debit", state)
    return {"debited": True}


@transactional
def credit(state):
    book("credit", state)


@transactional
def pay_out(state, item, index):
    book(item, state)
    return item


@transactional
def debit_slowly(state):
    write("debit")
    perform("debit_slowly", state)
    return {"by": step_context().attempt}


@transactional
def lose_the_connection(state):
    write("debit")
    record("lose_the_connection")
    if len(EffectLog(site_directory()).of(step_context().workflow_id)) == 1:
        db = step_context().connection
        with db.engine.connect() as other:
            other.execute(text(f"KILL {db.scalar(text('SELECT CONNECTION_ID()'))}"))
    write("credit")


@transactional
def return_nan(state):
    write("debit")
    return {"total": float("nan")}


@transactional
async def use_everything(state):
    from sqlalchemy.orm import Session  # at the top, it would slow the start of every test worker

    context = step_context()
    with Session(context.connection) as session:
        write("orm", session)
        session.commit()
    with suppress(LookupError), context.connection.begin_nested():
        write("undone")
        raise LookupError
    context.heartbeat("half")
    context.put_artifact("receipt", {"cancelled": context.cancelled})


@transactional
def break_the_rule(state):
    record("break_the_rule")
    db, how = step_context().connection, state["how"]
    write("before")
    if how == "swallowed commit":
        with suppress(PermanentError):
            db.commit()
    elif how == "driver commit":
        db.connection.dbapi_connection.commit()
        raise ConnectionError("would be tried again")
    elif how in ("commit", "rollback", "close"):
        getattr(db, how)()
    else:
        db.execute(text(how))
    if how == "rollback":
        write("after")


@transactional
def transfer(state):
    db, add = step_context().connection, text("UPDATE accounts SET moves = moves + 1 WHERE id = :id")
    db.execute(add, {"id": state["source"]})
    perform("transfer", state)
    db.execute(add, {"id": state["target"]})


@handler
def use_connection_without_asking(state):
    write("debit")
