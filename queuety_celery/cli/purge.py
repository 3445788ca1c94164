"""``purge``: delete old finished runs."""

from datetime import datetime, timedelta, timezone
from functools import partial

import click

from ..admin import Admin
from ..client import Queuety
from ..values import parsing
from . import output
from .app import pass_queuety
from .arguments import Typed, confirm, json_option, yes_option

_AGE = Typed(partial(parsing.length, is_age=True))


@click.command()
@click.option("--older-than", required=True, type=_AGE, metavar="AGE", help="Such as 90d, 12h or 30min.")
@click.option("--dry-run", is_flag=True, help="Count what would go, and delete nothing.")
@yes_option
@json_option
@pass_queuety
def purge(queuety: Queuety, older_than: timedelta, dry_run: bool, yes: bool, as_json: bool) -> None:
    """Delete runs that finished longer ago than AGE."""
    admin = Admin(queuety)
    admin.check_schema()
    database = admin.database_name
    # Fixed now, so that what goes is what the question named, however long the answer takes.
    cutoff = datetime.now(timezone.utc) - older_than
    if not (yes or dry_run):
        output.note(
            f"In {database}, purged runs cannot be retried. Those that still owe a compensation stay."
        )
        confirm(f"Delete the completed, failed and cancelled runs that ended before {output.moment(cutoff)}?")
    deleted = 0
    try:
        with output.progress_bar() as bar:
            task = bar.add_task("purge", total=None)
            for count in admin.purge_in_batches(older_than if yes else cutoff, dry_run=dry_run):
                deleted += count
                bar.advance(task, count)
    finally:
        if as_json:
            output.print_json({"deleted": 0, "would_delete": deleted} if dry_run else {"deleted": deleted})
        else:
            click.echo(f"{'Would delete' if dry_run else 'Deleted'} {output.counted(deleted, 'run')}.")
