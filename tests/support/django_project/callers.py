"""What a Django process does. Each function returns what it saw, for the test to judge."""

import io
import os
import signal
import threading
from contextlib import contextmanager, suppress

from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.db import DatabaseError, connection, connections, transaction
from django.test import Client
from orders.models import Order
from orders.workflows import fulfil
from shop.celery import queuety

from queuety_celery import QueuetyError

counting = queuety.workflow("counting").then("count")


class Abandoned(Exception):
    pass


@contextmanager
def rolled_back():
    with suppress(Abandoned), transaction.atomic():
        yield
        raise Abandoned


def manage(*words):
    call_command(*words, stdout=(out := io.StringIO()))
    return out.getvalue()


def setup_in_use():
    runtime = queuety._runtime()
    return connection.Database.__name__, runtime.database.url.drivername, runtime.settings.lease_seconds


def request(method, path, **data):
    response = getattr(Client(), method)(path, data)
    return response.status_code, response.json()


def orders_of(item):
    return Order.objects.filter(item=item).count()


def order_and_dispatch(item, flow=counting, **payload):
    Order.objects.create(item=item)
    return flow.dispatch({"item": item, **payload}, connection=connection)


def dispatch_and_roll_back(item):
    with transaction.atomic():
        run = order_and_dispatch(item, counting.idempotency_key(item), note="x" * 100_000)
        transaction.set_rollback(True)
    return run


def dispatch_and_commit_late(item):
    with transaction.atomic():
        run = counting.dispatch({"item": item}, connection=connection)
        later = counting.dispatch({"item": f"after {item}"}, connection=False)
        assert queuety.wait_until_finished(later, timeout=30).status == "completed"
        assert [event.kind for event in queuety.workflow_timeline(run)] == ["dispatched"]
        Order.objects.create(item=item)
    return run


def commit_and_die(item):
    """In a forked process, as a web server's are."""
    connections.close_all()
    if (pid := os.fork()) == 0:
        try:
            with transaction.atomic():
                order_and_dispatch(item, counting.idempotency_key(item))
            os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def roll_back_inner_block(item):
    with transaction.atomic():
        before = order_and_dispatch(item)
        with rolled_back():
            inner = order_and_dispatch(item)
        after = order_and_dispatch(item)
    return before, inner, after


def repeat_a_key(item):
    flow = counting.idempotency_key(item)
    with transaction.atomic():
        runs = [order_and_dispatch(item, flow), order_and_dispatch(item, flow)]
    with transaction.atomic():
        runs.append(order_and_dispatch(item, flow))
        Order.objects.create(item=item)
    return runs


def repeat_a_key_newer_than_the_snapshot(item):
    flow = counting.idempotency_key(item)
    with transaction.atomic("snapshot"):
        Order.objects.using("snapshot").count()
        first = flow.dispatch({"item": item}, connection=False)
        return first, flow.dispatch({"item": item}, connection=connections["snapshot"])


def dispatch_on(alias, payload, key):
    with transaction.atomic(alias):
        return counting.idempotency_key(key).dispatch(payload, connection=connections[alias])


def place(item):
    return fulfil.dispatch({"order_id": Order.objects.create(item=item).pk})


def pay_twice_and_roll_back_the_first(run):
    with rolled_back():
        queuety.signal(run, "paid", "undone", signal_id="payment", connection=connection)
    with transaction.atomic():
        queuety.signal(run, "paid", "kept", signal_id="payment", connection=connection)
        queuety.signal(run, "paid", "repeated", signal_id="payment", connection=connection)


def go_on_after_a_refused_signal(run, item):
    with transaction.atomic():
        try:
            queuety.signal(run, "paid", connection=connection)
        except QueuetyError as error:
            Order.objects.create(item=item)
            return error
    return None


def dispatch_in_a_broken_transaction(item):
    with transaction.atomic():
        with suppress(DatabaseError):
            Order.objects.create(item=None)
        counting.dispatch({"item": item}, connection=connection)


def signal_in_opposite_orders(runs, item):
    """Two requests deadlock, and the loser swallows the error. Returns the errors."""
    errors, both_hold_one = [], threading.Barrier(2)

    def signal_both(first, second):
        with suppress(transaction.TransactionManagementError), transaction.atomic():
            queuety.signal(first, "note", connection=connection)
            both_hold_one.wait(30)
            try:
                queuety.signal(second, "note", connection=connection)
            except DatabaseError as error:
                errors.append((type(error).__name__, error.args[0]))
            Order.objects.create(item=item)
        connection.close()

    threads = [threading.Thread(target=signal_both, args=pair) for pair in (runs, runs[::-1])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return errors


def close_connections():
    connections.close_all()


def replay_and_lose_the_answer():
    """Returns the error, and how many runs there are afterwards."""
    export = queuety.export_workflow(queuety.workflow("replayed once").wait_for_signal("go").dispatch())
    dialect = queuety._engine.database.pools.transactions.dialect

    def commit_and_lose_the_connection(raw):
        del dialect.do_commit
        raw.commit()
        with suppress(Exception):
            raw.cursor().execute("KILL CONNECTION_ID()")
        raw.cursor().execute("SELECT 1")

    dialect.do_commit, error = commit_and_lose_the_connection, None
    try:
        queuety.replay_workflow(export, connection=connection)
    except QueuetyError as raised:
        error = str(raised)
    return error, len(queuety.list_workflows(name="replayed once"))


def attempt(call, *arguments, **options):
    try:
        return call(*arguments, **options)
    except QueuetyError as error:
        return error


def gate():
    return queuety.workflow("gate").wait_for_signal("go", "answer").then("count")


def do_everything_and_roll_back(item):
    """Returns what the block saw, and the runs."""
    runs = [gate().dispatch({"item": item}) for _ in range(5)]
    queuety.cancel_workflow(runs[4])
    with rolled_back():
        runs.append(counting.dispatch({"item": item}))
        runs += counting.dispatch_many([{"item": item}])
        queuety.signal(runs[0], "go")
        queuety.cancel_workflow(runs[1])
        queuety.update_state(runs[2], {"item": "other"})
        queuety.skip_step(runs[3])
        queuety.delete_workflow(runs[4])
        seen = [queuety.workflow_status(run).status for run in (runs[5], runs[1])]
        seen += [
            queuety.workflow_status(runs[2]).state["item"],
            type(attempt(queuety.workflow_status, runs[4])),
        ]
    return seen, runs


def mend_in_a_block(alias, item):
    run = gate().dispatch({"item": item})
    with transaction.atomic(alias):
        return attempt(queuety.skip_step, run) or run


def wait_in_a_block(item):
    """For a new run, for one that an inner block has locked and rolled back, and for an untouched one."""
    locked, untouched = counting.dispatch_many([{"item": item}] * 2)
    with transaction.atomic():
        new = counting.dispatch({"item": item})
        with rolled_back():
            queuety.put_artifact(locked, "note", 1)
        return [attempt(queuety.wait_until_finished, run, 30) for run in (new, locked, untouched)]


def dispatch_apart(item):
    """Before the block has written, and after."""
    with rolled_back():
        first = attempt(counting.dispatch, {"item": item}, connection=False)
        Order.objects.create(item=item)
        second = attempt(counting.dispatch, {"item": item}, connection=False)
    return first, second


def dispatch_from_asyncio_and_roll_back(item):
    with rolled_back():
        return async_to_sync(queuety.aio.dispatch)(counting, {"item": item})


def dispatch_in_each_way(item):
    later = []
    with transaction.atomic():
        refused = attempt(counting.dispatch, {"item": item})
        transaction.on_commit(lambda: later.append(counting.dispatch({"item": item})))
        apart = counting.dispatch({"item": item}, connection=False)
        queuety.workflow_status(apart)
    return refused, apart, *later


def request_that_fails(item):
    return Client(raise_request_exception=False).post("/fails/", {"item": item}).status_code
