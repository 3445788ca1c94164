"""Finding the user's ``Queuety``, and who is using it."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import click
from celery import Celery
from celery.app.utils import find_app

from queuety_celery_plugin import raise_on_interrupt

from ..admin import acting_as, of_this_process
from ..client import Queuety, attached_to
from ..errors import describe
from .exits import Failure, ending_plainly
from .output import printable


@dataclass(frozen=True)
class AppOption:
    name: str | None

    @property
    def app(self) -> Celery:
        if not self.name:
            message = "Name your Celery app before the command, as in: queuety -A shop status 42"
            raise click.UsageError(message)
        try:
            found = find_app(self.name)
        except Exception as error:
            raise click.UsageError(
                printable(f"Cannot load the Celery app {self.name!r}: {describe(error)}. Check -A.")
            ) from None
        app = found.app if isinstance(found, Queuety) else found
        if not isinstance(app, Celery):
            raise click.UsageError(f"{self.name!r} is not a Celery app. Pass what `celery -A` takes.")
        return app


def _find_queuety(app: Celery) -> Queuety:
    # Handlers and templates often live in the task modules, which a worker imports and we must too.
    try:
        app.loader.import_default_modules()
    except Exception as error:
        raise Failure(f"Cannot import the app's task modules: {describe(error)}") from None
    queuety = attached_to(app)
    if queuety is None:
        message = "This Celery app has no Queuety. Add `queuety = Queuety(app, url)` where the app is made."
        raise click.ClickException(message)
    return queuety


def pass_queuety(command: Callable[..., None]) -> Callable[..., None]:
    """Both ``celery`` and ``queuety`` leave an object with an ``app`` in the context."""

    @functools.wraps(command)
    def with_queuety(**arguments: Any) -> None:
        with ending_plainly():
            queuety = _find_queuety(click.get_current_context().obj.app)
            raise_on_interrupt()
            command(queuety, **arguments)

    return with_queuety


def as_operator() -> AbstractContextManager[None]:
    """Changes made inside carry the operator's name in the timeline."""
    return acting_as(printable(of_this_process()))
