"""``queuety -A app ...``, which is also ``celery -A app queuety ...``."""

import click

from queuety_celery_plugin import exit_on_interrupt, raise_on_interrupt

from . import (
    actions,
    bulk,
    dashboard,
    limits,
    listing,
    mending,
    metrics,
    privacy,
    purge,
    runs,
    schedules,
    service,
    step_figures,
    watch,
)
from .app import AppOption

_COMMANDS = [
    *(
        service.migrate,
        service.relay,
        service.check,
        service.doctor,
        dashboard.dashboard,
        metrics.metrics,
        purge.purge,
    ),
    *(listing.list_runs, runs.status, runs.timeline, runs.state_at, runs.artifacts, runs.graph, runs.export),
    *(watch.watch, limits.limits, limits.set_limit, privacy.delete, privacy.rekey),
    *(step_figures.failures, step_figures.slowest),
    *actions.COMMANDS,
    *bulk.COMMANDS,
    *mending.COMMANDS,
    *schedules.COMMANDS,
]
for _command in _COMMANDS:
    if any(parameter.name == "run" for parameter in _command.params):
        _command.epilog = "RUN is an id, such as 42, or an idempotency key, such as key:order-1234."


@click.group(commands=_COMMANDS)
@click.option(
    "-A", "--app", envvar="CELERY_APP", metavar="APP", help="The Celery app, as `celery -A` takes it."
)
@click.pass_context
def main(ctx: click.Context, app: str | None) -> None:
    """Run and manage durable workflows."""
    exit_on_interrupt()
    ctx.call_on_close(raise_on_interrupt)
    if app or ctx.obj is None:
        ctx.obj = AppOption(app)
