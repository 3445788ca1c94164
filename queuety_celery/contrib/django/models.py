"""A model without a table. It carries the dashboard's permissions, and its place in the admin."""

from typing import Any

from django.db import models


class _NoRows(models.Manager):
    def get_queryset(self) -> Any:
        return super().get_queryset().none()  # or dumpdata would look for a table


class Workflow(models.Model):
    objects = _NoRows()

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view", "change")
