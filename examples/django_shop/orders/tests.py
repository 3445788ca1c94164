"""Run these with ``pytest``. They need no server."""

import pytest
from django.db import transaction

from queuety_celery import current_queuety

from . import checkout
from .models import Booking, Order, Product
from .workflows import PRICE, ship

pytestmark = pytest.mark.django_db


@pytest.fixture
def kit(queuety_kit):
    return queuety_kit(current_queuety())


@pytest.fixture
def order(kit, client):
    return Order.objects.get(pk=client.post("/orders/", {"item": "teapot"}).json()["order"])


def pay(client, order):
    return client.post(f"/orders/{order.pk}/payment/", {"reference": "pay-1"})


def books():
    return (
        Order.objects.get().status,
        Product.objects.get().stock,
        [line.cents for line in Booking.objects.all()],
    )


def test_a_paid_order_is_booked_and_shipped(kit, client, order):
    pay(client, order)
    kit.drain()

    assert books() == ("shipped", 99, [PRICE])


def test_an_unpaid_order_is_released_and_refuses_a_late_payment(kit, client, order):
    kit.skip(days=4)

    assert books() == ("released", 100, [])
    assert pay(client, order).status_code == 409
    assert Order.objects.get().payment == ""


def test_an_order_that_cannot_be_shipped_is_refunded_and_released(kit, client, order):
    kit.fail(ship)
    pay(client, order)
    kit.skip(hours=1)

    assert books() == ("released", 100, [PRICE, -PRICE])


def test_an_order_that_is_rolled_back_leaves_no_run(kit):
    with transaction.atomic():
        checkout.place(Order(item="teapot"))
        transaction.set_rollback(True)

    assert current_queuety().list_workflows() == []


def test_the_dashboard_is_in_the_admin(order, admin_client):
    assert "/admin/queuety/workflow/" in admin_client.get("/admin/").text
    assert "Needs a person" in admin_client.get("/admin/queuety/workflow/", follow=True).text
    assert "fulfil_order" in admin_client.get("/admin/workflows/runs").text
