"""``failures`` and ``slowest``."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

import click

from ..client import Queuety
from ..values import parsing
from . import output
from .app import pass_queuety
from .arguments import Typed, json_option


def _options(command: Callable[..., None]) -> Callable[..., None]:
    about = "A length of time such as 30min or 7d, or a moment such as 2030-01-31T14:00."
    since = click.option("--since", type=Typed(parsing.since), default="1h", show_default=True, help=about)
    return since(click.option("--name", help="The workflow's name.")(json_option(pass_queuety(command))))


@click.command()
@_options
def failures(queuety: Queuety, since: timedelta | datetime, name: str | None, as_json: bool) -> None:
    """List the steps that fail most, by type of error."""
    found = queuety.failures(since, name=name)
    rows = [
        (one.workflow, one.step, one.error, one.attempts, one.runs, output.moment(one.last_at))
        for one in found
    ]
    _print(
        found,
        ("WORKFLOW", "STEP", "ERROR", "ATTEMPTS", "RUNS", "LAST"),
        rows,
        "No attempt has failed",
        as_json,
    )


@click.command()
@_options
def slowest(queuety: Queuety, since: timedelta | datetime, name: str | None, as_json: bool) -> None:
    """List the steps whose handlers take longest, in seconds."""
    found = queuety.step_times(since, name=name)
    rows = [(one.workflow, one.step, one.count, f"{one.p50:.3f}", f"{one.p95:.3f}") for one in found]
    _print(found, ("WORKFLOW", "STEP", "COUNT", "P50", "P95"), rows, "No step has succeeded", as_json)


def _print(
    found: object, headers: Sequence[str], rows: Sequence[Sequence[Any]], none: str, as_json: bool
) -> None:
    if as_json:
        output.print_json(found)
    elif rows:
        output.print_rows(headers, rows)
    else:
        output.note(f"{none} in that time. --since looks further back.")
