"""Requests: signals whose sender waits for what ``on_signal``'s handler returns."""

from ..engine import on_signal, queueing
from ..engine.transaction import Change
from ..errors import DefinitionError, InvalidTransition
from ..store.queries import jobs, signals
from ..store.tables.job import JobStatus, SignalJob
from . import signalling
from .signalling import NewSignal


def send(change: Change, new: NewSignal) -> int:
    """The number of its signal, which is that of the first if the id has come before."""
    run, name = change.run, str(new.name)
    if first := signals.with_id(change.db, run.id, name, new.id_digest):
        if first.reply is None:
            raise InvalidTransition(
                f"Workflow {run.id} has had this signal_id from signal(), so there is no reply to give. "
                "Give the request an id of its own."
            )
        return int(first.number)
    if not run.live:
        raise InvalidTransition(f"Cannot ask workflow {run.id}: it is {run.status}, so it would never reply.")
    if name not in change.definition.signal_handlers:
        raise DefinitionError(
            f"Workflow {run.id} has no on_signal for {name!r}, so nothing would reply. It has one for: "
            f"{', '.join(change.definition.signal_handlers) or 'no signal'}. Use signal() to end a wait."
        )
    number = run.events + 1
    signalling.send(change, new)
    return number


def withdraw(change: Change, name: str, number: int) -> bool:
    """False if a handler has begun on it. The job's lock decides a race with its claim."""
    run, fate = change.run, signals.fate(change.db, change.run.id, number)
    if fate is None or fate.consumed:
        return fate is not None and "withdrawn" in fate.reply
    job = jobs.lock(change.db, run.id, f"signal.{number}")
    if run.begun_signal == number or (job and job.status is JobStatus.RUNNING):
        return False
    if job:
        queueing.drop(change, SignalJob)
    signals.free_id(change.db, run.id, number)  # so that the sender can try again
    run.signals_waiting += (
        name not in change.definition.signal_handlers
    )  # a new definition has not counted it
    on_signal.drop(change, number, {"withdrawn": True}, "signal_withdrawn", note=name)
    change.proceed_soon()
    return True
