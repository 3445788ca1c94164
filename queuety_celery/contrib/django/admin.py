"""Lists the dashboard on the admin's front page, if the project has mounted it."""

from typing import Any

from django.contrib import admin
from django.urls import NoReverseMatch, path, reverse
from django.views.generic import RedirectView

from .models import Workflow


@admin.register(Workflow)
class WorkflowAdmin(admin.ModelAdmin):
    def get_urls(self) -> list[Any]:
        return [
            path(
                "", RedirectView.as_view(pattern_name="queuety:dashboard"), name="queuety_workflow_changelist"
            )
        ]

    def has_module_permission(self, request: Any) -> bool:
        try:
            reverse("queuety:dashboard")
        except NoReverseMatch:
            return False
        return bool(super().has_module_permission(request))

    def has_add_permission(self, request: Any) -> bool:
        return False
