from django.contrib import admin, messages
from django.urls import reverse
from django.utils.html import format_html

from queuety_celery import InvalidTransition

from . import checkout
from .models import Booking, Order, Product


@admin.register(Order)
class OrderAdmin(admin.ModelAdmin):
    fields = ("item",)
    list_display = ("__str__", "item", "status", "payment", "run")
    actions = ("record_payment",)

    def save_model(self, request, order, form, change):
        if change:
            order.save()
        else:
            checkout.place(order)

    def run(self, order):
        return format_html(
            '<a href="{}runs/{}">run {}</a>', reverse("queuety:dashboard"), *[order.workflow_id] * 2
        )

    @admin.action(description="Record a payment")
    def record_payment(self, request, orders):
        for order in orders:
            try:
                checkout.record_payment(order, f"by-hand-{order.pk}")
            except InvalidTransition as error:
                self.message_user(request, str(error), messages.ERROR)


admin.site.register(Product, list_display=("name", "stock"))
admin.site.register(Booking, list_display=("order", "cents"))
