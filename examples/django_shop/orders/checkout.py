"""Each call joins the ``atomic()`` block around it, so an order and its run commit together."""

from django.db import transaction

from queuety_celery import current_queuety

from .models import Order
from .workflows import fulfil


@transaction.atomic
def place(order):
    order.save()
    order.workflow_id = fulfil.dispatch({"order_id": order.pk})
    order.save()
    return order


@transaction.atomic
def record_payment(order, reference):
    Order.objects.filter(pk=order.pk).update(payment=reference)
    # Gateways repeat their webhooks, and a repeated signal_id is ignored.
    current_queuety().signal(order.workflow_id, "paid", reference, signal_id=reference)
