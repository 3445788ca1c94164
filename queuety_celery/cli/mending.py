"""Commands that mend one run."""

from typing import Any

import click

from ..admin import Admin
from ..client import Queuety
from .actions import action
from .app import pass_queuety
from .arguments import data_options

reason_option = click.option("--reason", help="Why. It is shown in the timeline.")


@click.command("update-state")
@click.argument("run")
@click.option("--remove", multiple=True, metavar="KEY", help="A key or a path to take out. Repeatable.")
@reason_option
@pass_queuety
@data_options
@action
def update_state(queuety: Queuety, run: int, remove: tuple[str, ...], reason: str | None, data: Any) -> None:
    """Merge the data into the state of a run that is at rest."""
    if data is None and not remove:
        raise click.UsageError("Give --data, --data-file or --remove.")
    Admin(queuety).correct_state(run, data, remove, reason)


@click.command("skip-step")
@click.argument("run")
@reason_option
@pass_queuety
@data_options
@action
def skip_step(queuety: Queuety, run: int, reason: str | None, data: Any) -> None:
    """Go on as if the current step had returned the data."""
    queuety.skip_step(run, Admin(queuety).fitted(run, data), reason=reason)


@click.command("dismiss-compensation")
@click.argument("run")
@click.option("--reason", required=True, help="How it was settled. It is shown in the timeline.")
@pass_queuety
@action
def dismiss_compensation(queuety: Queuety, run: int, reason: str) -> None:
    """Record that what a run still owes has been settled by hand."""
    queuety.dismiss_compensation(run, reason=reason)


COMMANDS = [update_state, skip_step, dismiss_compensation]
