"""Finding the project's ``Queuety``, and checking its workflows."""

from importlib import import_module
from typing import Any

from django.conf import settings
from django.core import checks
from django.utils.module_loading import module_has_submodule

from ...shared import current_or_none


def import_celery_module() -> None:
    """Not every project imports its ``celery.py`` at start-up. It lies beside the settings, or above."""
    package = getattr(settings, "SETTINGS_MODULE", None) or ""
    while current_or_none() is None and (package := package.rpartition(".")[0]):
        if module_has_submodule(import_module(package), "celery"):
            import_module(f"{package}.celery")


def check_workflows(**_: Any) -> list[Any]:
    if (queuety := current_or_none()) is None:
        hint = "Add `queuety = Queuety(app)` to the project's celery.py, or import the module that has it."
        return [checks.Warning("The current Celery app has no Queuety.", hint, id="queuety.W001")]
    return [checks.Error(str(problem), id="queuety.E001") for problem in queuety.check()]
