"""Processes that each make one move at the same moment, and the moves that they know."""

import multiprocessing
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import sqlalchemy

from queuety_celery import END, InvalidTransition
from tests.app import basic
from tests.support.switches import Gates

RACERS = 3
REFUSED = "refused"
_FINEST_SHIFT = 0.002

_shared = SimpleNamespace(barrier=None)
_clients = {}


class Racers(ProcessPoolExecutor):
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        super().__init__(RACERS, context, _join, (context.Barrier(RACERS),))

    def race(self, site, *moves, delays=(0,) * RACERS):
        """A move is a function of a ``Queuety``, then its other arguments. Returns what each returned."""
        assert len(moves) == RACERS
        pairs = zip(delays, moves, strict=True)
        futures = [self.submit(_make_move, site.config(), delay, *move) for delay, move in pairs]
        return [future.result(timeout=90) for future in futures]


def close_in(one_round, rounds):
    """Repeat a race near the point where its winner changes, however fast the machine is.

    ``one_round(mine, theirs)`` delays each side by so many seconds, and says whether "mine" won.
    """
    wins, handicap, shift, last = Counter(), 0, _FINEST_SHIFT, None
    while wins.total() < rounds or min(wins[True], wins[False]) < 3:
        assert wins.total() < 10 * rounds, f"one side nearly always wins: {wins}"
        won = one_round(max(handicap, 0), max(-handicap, 0))
        wins[won] += 1
        shift = min(shift * 2, 0.1) if won == last else max(shift / 2, _FINEST_SHIFT)
        handicap, last = handicap + (shift if won else -shift), won


def _join(barrier):
    _shared.barrier = barrier


def _make_move(config, delay, function, *arguments):
    if config.directory not in _clients:
        _clients[config.directory] = config.build()[1]
    _shared.barrier.wait(60)
    time.sleep(delay)
    try:
        return function(_clients[config.directory], *arguments)
    except InvalidTransition:
        return REFUSED


def open_gate(queuety, directory, name):
    Gates(directory).release(name)


def pay(queuety, run):
    queuety.signal(run, "paid", "in full", signal_id="payment")


def dispatch_once(queuety, key, connection=None):
    flow = queuety.workflow("once").then(basic.increment).idempotency_key(key)
    return flow.dispatch(connection=connection)


def dispatch_in_transaction(queuety, key, commit=True):
    url = queuety.app.conf.queuety_url
    engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool, isolation_level="REPEATABLE READ")
    with engine.connect() as connection:
        connection.exec_driver_sql("SELECT COUNT(*) FROM queuety_runs")
        _shared.barrier.wait(60)  # every snapshot is older than the run
        run = dispatch_once(queuety, key, connection)
        if commit:
            connection.commit()
        return run


def dispatch_beside_transaction(queuety, key):
    _shared.barrier.wait(60)
    return dispatch_once(queuety, key)


def migrate_and_dispatch(queuety):
    queuety.migrate()
    return dispatch_once(queuety, "first")


def hold_payment(queuety, key):
    return queuety.signal_by_key("held", key, "paid", {"paid": True}, signal_id="payment", hold_for=60)


def dispatch_listener(queuety, key):
    """It ends within its dispatch, so a signal that it does not get then is refused or lost."""
    return queuety.workflow("held").on_signal("paid").goto(END).idempotency_key(key).dispatch()


def answer_gate(queuety, method, run, gate):
    getattr(queuety, method)(run, gate=gate)
