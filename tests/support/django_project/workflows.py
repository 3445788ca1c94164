import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

from asgiref.sync import sync_to_async
from django.db import DatabaseError, IntegrityError, connection, transaction
from django.db.models import F
from orders.models import Order, Product
from shop.celery import queuety

from queuety_celery import shared_handler, step_context
from tests.support.inside import perform

_pair = threading.Barrier(2)


@queuety.handler(name="count", max_attempts=1)
def count(state):
    return {"counts": [*state.get("counts", []), Order.objects.filter(item=state["item"]).count()]}


@queuety.handler(name="count_async", max_attempts=1)
async def count_async(state):
    return {"counts": [*state.get("counts", []), await Order.objects.filter(item=state["item"]).acount()]}


@queuety.handler(name="meet", max_attempts=1)
async def meet(state):
    """Waits for another step on the thread where the async ORM runs its queries."""
    await sync_to_async(_pair.wait)(10)
    return await count_async(state)


@queuety.handler(name="without_orm", max_attempts=1)
async def without_orm(state):
    return {"awaited": True}


def _die_at_commit(*, after):
    commit = connection._commit

    def commit_and_die():
        if after:
            commit()
        os.kill(os.getpid(), signal.SIGKILL)

    connection._commit = commit_and_die


@shared_handler(name="debit", transactional=True, backoff=[0])
def debit(state):
    """Stores one order, and then does what ``state["then"]`` says."""
    item, then, attempt = state["item"], state.get("then"), step_context().attempt
    Order.objects.create(item=item)
    transaction.on_commit(lambda: Order.objects.create(item=f"after {item}"))
    if then == "fail twice" and attempt < 3:
        raise ConnectionError("not yet")
    if then in ("die before", "die after") and attempt == 1:
        _die_at_commit(after=then == "die after")
    if then == "nest":
        with suppress(IntegrityError), transaction.atomic():
            Order.objects.create(item=item)
            transaction.on_commit(lambda: Order.objects.create(item=f"after {item}"))
            Order.objects.create(item=None)
    if then == "swallow":
        with suppress(IntegrityError):
            Order.objects.create(item=None)
    if then == "dispatch":
        queuety.workflow(f"from {item}").then("count").dispatch({"item": item})
        if attempt == 1:
            raise ConnectionError("not yet")
    if then == "write elsewhere":
        Order.objects.using("narrow").count()
        Order.objects.using("narrow").create(item=item)
    if then == "commit":
        connection.cursor().execute("COMMIT")
    if then == "thread":
        with ThreadPoolExecutor(1) as thread:
            thread.submit(Order.objects.create, item=item).result()
    if then == "close":
        connection.close()
    if then == "raise later":
        transaction.on_commit(lambda: 1 / 0)
    if state.get("is_in_kit"):  # where the step's own connection is to the kit's database
        return None
    count = f"SELECT COUNT(*) FROM orders_order WHERE item = '{item}'"
    return {"seen": step_context().connection.exec_driver_sql(count).scalar()}


@shared_handler(name="overrun", transactional=True, timeout=0.3, max_attempts=1)
def overrun(state):
    Order.objects.create(item=state["item"])
    with transaction.atomic() if state["then"] == "nested" else nullcontext():
        connection.cursor().execute("SELECT SLEEP(1)")


@shared_handler(name="debit_async", transactional=True)
async def debit_async(state):
    await Order.objects.acreate(item=state["item"])


@shared_handler(name="swap", transactional=True, max_attempts=1)
def swap(state):
    """Takes one from each of two products, with a wait in between."""
    first, second = state["products"]
    Product.objects.filter(name=first).update(stock=F("stock") - 1)
    perform("swap", state)
    with suppress(*[DatabaseError] * state["swallows"]), transaction.atomic():
        Product.objects.filter(name=second).update(stock=F("stock") - 1)
