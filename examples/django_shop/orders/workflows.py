"""A reusable app's saga. It knows nothing of the project, and each handler's writes happen exactly once."""

from datetime import timedelta

from django.db.models import F

from queuety_celery import PermanentError, current_queuety, shared_handler, shared_workflow

from .models import Booking, Order, Product

PRICE = 1990


def _set_status(state, status):
    Order.objects.filter(pk=state["order_id"]).update(status=status)


@shared_handler(transactional=True)
def reserve(state):
    product, _ = Product.objects.get_or_create(name=Order.objects.get(pk=state["order_id"]).item)
    if not Product.objects.filter(pk=product.pk, stock__gt=0).update(stock=F("stock") - 1):
        raise PermanentError(f"{product} is sold out")
    _set_status(state, "reserved")
    return {"product_id": product.pk}


@shared_handler(transactional=True)
def release(state):
    Product.objects.filter(pk=state["product_id"]).update(stock=F("stock") + 1)
    _set_status(state, "released")


@shared_handler(transactional=True)
def book(state):
    Booking.objects.create(order_id=state["order_id"], cents=PRICE)


@shared_handler(transactional=True)
def refund(state):
    Booking.objects.create(order_id=state["order_id"], cents=-PRICE)


@shared_handler(transactional=True)
def ship(state):
    _set_status(state, "shipped")
    return {"parcel": f"parcel-{state['order_id']}"}


fulfil = (
    shared_workflow("fulfil_order")
    .then(reserve, "reserve")
    .compensate_with(release)
    .wait_for_signal("paid", "payment", name="payment", timeout=timedelta(days=3))
    .then(book, "book")
    .compensate_with(refund)
    .then(ship, "ship")
    .compensate_on_failure()
)
# So that `manage.py check` looks at it, and others can start it by name.
current_queuety().register_workflow(fulfil)
