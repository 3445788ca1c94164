"""The parts of one ``Queuety``, wired together on first use, when the host's settings are complete."""

import sys
from collections.abc import Callable

from celery import Celery

from .. import tracing
from ..engine.core import Engine
from ..engine.view import Context
from ..errors import SetupError
from ..handlers.registry import Registry
from ..settings import Settings
from ..store.db.database import Database
from ..store.db.urls import EXAMPLE
from ..store.queries.catalog import CodeBase
from ..worker.executor import Executor
from .relay import Relay


class Runtime:
    def __init__(self, app: Celery, target: object, registry: Registry) -> None:
        target = target or app.conf.get("queuety_url") or _django_database()
        if not target:
            raise SetupError(
                f'No database is set for workflows. Pass its URL, as in Queuety(app, "{EXAMPLE}"), '
                "or set queuety_url in the Celery configuration."
            )
        self.settings = Settings.read(app.conf.get)
        settings = self.settings
        self.database = Database(
            target, settings.lease_seconds, pool_size=settings.pool_size, keys=settings.encryption_keys
        )
        self.relay = Relay(app, self.database, self.settings)
        self.engine = Engine(Context(self.settings, registry, self.database, code_base(app)), self.relay)
        self.executor = Executor(self.engine)
        self._app = app
        tracing.in_use()  # before the first query, whose parameters Sentry would keep

    def refuse_late_keys(self) -> None:
        if not self.settings.encryption_keys and self._app.conf.get("queuety_encryption_keys"):
            raise SetupError(
                "queuety_encryption_keys was set after this process first used its workflows, so values "
                "would be stored unencrypted. Set it before the first call."
            )


GetRuntime = Callable[[], Runtime]


def code_base(app: Celery) -> CodeBase:
    return CodeBase(app.main or "", app.conf.task_default_queue)


def _django_database() -> object:
    if "django" not in sys.modules:
        return None
    from ..store.db.django import default_address

    return default_address()
