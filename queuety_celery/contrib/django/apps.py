from django.apps import AppConfig
from django.core import checks
from django.db.models.signals import post_migrate, pre_migrate
from django.utils.module_loading import autodiscover_modules

from ...client.base import Client
from . import project, tables, test_runs
from .aliases import note_settings
from .framework import DjangoFramework


class QueuetyConfig(AppConfig):
    name = "queuety_celery.contrib.django"
    label = "queuety"
    verbose_name = "Queuety"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        note_settings()
        Client._framework = DjangoFramework()
        checks.register(project.check_workflows, "queuety")
        # Before the project's own migrations, which may dispatch.
        pre_migrate.connect(tables.migrate, sender=self)
        post_migrate.connect(test_runs.forget_runs, sender=self)
        project.import_celery_module()
        autodiscover_modules("workflows")
