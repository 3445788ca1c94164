"""Finding runs by a filter, and showing them as a table."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import fields
from itertools import islice
from typing import Any, get_args

import click
from rich.console import Console, OverflowMethod
from rich.text import Text

from ..admin import Admin
from ..bulk import Filter
from ..client import Queuety
from ..errors import QueuetyError
from ..model import COMPENSATION_STATES, WaitType, WorkflowStatus, WorkflowSummary
from ..values import parsing
from . import output
from .app import pass_queuety
from .arguments import OneOf, Typed, json_option

_MOMENT = "As in 2030-01-31 or 2030-01-31T14:00, in UTC unless it has an offset."
_WIDTH_WITH_ERRORS = 110


def _where(ctx: click.Context, parameter: click.Parameter, pairs: Sequence[str]) -> Any:
    try:
        return parsing.where(pairs) or None
    except QueuetyError as error:
        raise click.BadParameter(output.printable(str(error))) from None


def _run_id(text: str) -> int:
    if not 0 < (number := parsing.whole_number(text) or 0) <= parsing.LARGEST_ID:
        raise parsing.Unclear(text, "is no run's id", "Write it like 42")
    return number


def _not_empty(ctx: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    # An unset shell variable must not widen a filter.
    if value == "":
        raise click.BadParameter("it is empty.")
    return value


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command ``wanted``. Goes below ``pass_queuety``."""
    statuses = [status.value for status in WorkflowStatus]

    @click.option("--status", type=OneOf(statuses), metavar="STATUS", help=", ".join(statuses) + ".")
    @click.option("--name", callback=_not_empty, help="The workflow's name.")
    @click.option("--key", callback=_not_empty, help="The exact idempotency key.")
    @click.option("--compensation", type=OneOf(COMPENSATION_STATES), help="Its status.")
    @click.option(
        "--error", callback=_not_empty, help="Text in the run's error, or in one that is being retried."
    )
    @click.option(
        "--where",
        multiple=True,
        metavar="PATH=VALUE",
        callback=_where,
        help="A field of search_by, as in customer=7 or address.city=Oslo. Repeatable.",
    )
    @click.option("--key-prefix", callback=_not_empty, help="The start of the idempotency key.")
    @click.option("--created-after", metavar="TIME", type=Typed(parsing.moment), help=_MOMENT)
    @click.option("--created-before", metavar="TIME", type=Typed(parsing.moment), help=_MOMENT)
    @click.option("--wait-type", type=OneOf(get_args(WaitType)), help="What the run waits for.")
    @click.option("--unconsumed-signals", is_flag=True, help="It ended with a signal that nothing took.")
    @functools.wraps(command)
    def with_filter(queuety: Queuety, **arguments: Any) -> None:
        names = [field.name for field in fields(Filter) if field.name in arguments]
        wanted = Filter(**{name: arguments.pop(name) for name in names})
        command(queuety, wanted=wanted, **arguments)

    return with_filter


@click.command("list")
@pass_queuety
@filter_options
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, show_default=True, help="Runs a page.")
@click.option("--before", type=Typed(_run_id), metavar="ID", help="Start below this id.")
@json_option
def list_runs(queuety: Queuety, wanted: Filter, limit: int, before: int | None, as_json: bool) -> None:
    """List runs, newest first."""
    found = list(islice(wanted.runs(queuety, before, limit + 1), limit + 1))
    if as_json:
        output.print_json(found[:limit])
    elif not found:
        output.note("No runs match.")
    else:
        print_runs(found[:limit])
        if len(found) > limit:
            output.note(f"For the next page, add --before {found[limit - 1].workflow_id}")
    for one in Admin(queuety).inspector.expired_signals(limit) if wanted.unconsumed_signals else ():
        if wanted.name in (None, one.workflow):
            held = f"The signal {one.name!r} for {one.workflow!r}, held at {output.moment(one.held_at)}"
            output.note(f"{held}, reached no run. Its data: {output.one_line(one.data, 200)}")


def print_runs(runs: Sequence[WorkflowSummary]) -> None:
    if console := output.terminal():
        headers = ["ID", "NAME", "KEY", "STATUS", "STEP", "AGE", "ERROR"]
        if console.width < _WIDTH_WITH_ERRORS or not any(run.error for run in runs):
            headers.pop()
        output.print_table(console, headers, [_cells(run, console)[: len(headers)] for run in runs])
        return
    output.print_row(["ID", "NAME", "KEY", "STATUS", "COMPENSATION", "STEP", "CREATED", "ERROR"])
    for run in runs:
        position = (run.status, run.compensation, run.current_step_name)
        created = run.created_at.isoformat(timespec="seconds")
        output.print_row([run.workflow_id, run.name, run.idempotency_key, *position, created, run.error])


def _cells(run: WorkflowSummary, console: Console) -> list[Text]:
    def clipped(value: str | None) -> Text:
        overflow: OverflowMethod = "crop" if console.options.ascii_only else "ellipsis"
        return Text(output.one_line(value, 60), no_wrap=True, overflow=overflow)

    status = Text(run.status.value, output.colour_of(run.status))
    if run.compensation:
        status.append(f"\nundo {run.compensation}", output.colour_of(run.compensation))
    names = clipped(run.name), clipped(run.idempotency_key)
    age, error = Text(output.span(output.age(run.created_at))), Text(output.one_line(run.error, 50))
    return [Text(str(run.workflow_id), "bold"), *names, status, clipped(run.current_step_name), age, error]
