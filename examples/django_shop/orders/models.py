from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=100, unique=True)
    stock = models.PositiveIntegerField(default=100)

    def __str__(self):
        return self.name


class Order(models.Model):
    item = models.CharField(max_length=100)
    status = models.CharField(max_length=20, default="placed")
    payment = models.CharField(max_length=100, blank=True)
    workflow_id = models.BigIntegerField(null=True)

    def __str__(self):
        return f"order {self.pk}"


class Booking(models.Model):
    """A line in the books. A refund is a second line, with a negative amount."""

    order = models.ForeignKey(Order, models.PROTECT, related_name="bookings")
    cents = models.IntegerField()
