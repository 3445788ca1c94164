"""Finding runs by a filter, and showing them as a table."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

import click
from rich.console import Console, OverflowMethod
from rich.text import Text

from ..client import Queuety
from ..model import COMPENSATION_STATES, CompensationState, StatusName, WorkflowStatus, WorkflowSummary
from . import output
from .app import pass_queuety
from .arguments import json_option

_PAGE = 1000
_WIDTH_WITH_ERRORS = 110


@dataclass(frozen=True)
class Filter:
    status: WorkflowStatus | StatusName | None = None
    name: str | None = None
    key: str | None = None
    compensation: CompensationState | None = None
    error: str | None = None

    def fits_error(self, error: str | None) -> bool:
        return (self.error or "") in (error or "")

    def runs(
        self, queuety: Queuety, before: int | None = None, page: int = _PAGE
    ) -> Iterator[WorkflowSummary]:
        """Newest first."""
        size = _PAGE if self.error else min(page, _PAGE)
        while True:
            found = queuety.list_workflows(
                status=self.status,
                name=self.name,
                idempotency_key=self.key,
                compensation=self.compensation,
                limit=size,
                before=before,
            )
            yield from (run for run in found if self.fits_error(run.error))
            if len(found) < size:
                return
            before = found[-1].workflow_id


def _not_empty(ctx: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    # An unset shell variable must not widen a filter.
    if value == "":
        raise click.BadParameter("it is empty.")
    return value


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command ``wanted``. Goes below ``pass_queuety``."""
    statuses = [status.value for status in WorkflowStatus]

    @click.option("--status", type=click.Choice(statuses), metavar="STATUS", help=", ".join(statuses) + ".")
    @click.option("--name", callback=_not_empty, help="The workflow's name.")
    @click.option("--key", callback=_not_empty, help="The exact idempotency key.")
    @click.option("--compensation", type=click.Choice(COMPENSATION_STATES), help="Its status.")
    @click.option("--error", callback=_not_empty, help="Text that the run's error contains.")
    @functools.wraps(command)
    def with_filter(queuety: Queuety, **arguments: Any) -> None:
        wanted = Filter(**{field.name: arguments.pop(field.name) for field in fields(Filter)})
        command(queuety, wanted=wanted, **arguments)

    return with_filter


@click.command("list")
@pass_queuety
@filter_options
@click.option("--limit", type=click.IntRange(1, 100_000), default=50, show_default=True, help="Runs a page.")
@click.option("--before", type=click.IntRange(1, 2**63 - 1), metavar="ID", help="Start below this id.")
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
    return [
        Text(str(run.workflow_id), "bold"),
        clipped(run.name),
        clipped(run.idempotency_key),
        status,
        clipped(run.current_step_name),
        Text(output.span(output.age(run.created_at))),
        Text(output.one_line(run.error, 50)),
    ]
