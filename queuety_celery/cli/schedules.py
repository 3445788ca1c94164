"""``schedules``, and the commands that steer one."""

from collections.abc import Callable, Sequence
from datetime import datetime

import click

from ..admin import Admin
from ..client import Queuety
from ..inspection.wording import timing
from ..model import ScheduleStatus
from ..values import parsing
from . import output
from .app import as_operator, pass_queuety
from .arguments import Typed, confirm, json_option, yes_option

_HEADERS = ("KEY", "WORKFLOW", "WHEN", "NEXT", "BEHIND", "MISSED", "LAST_RUN", "SET_BY")


@click.command()
@json_option
@pass_queuety
def schedules(queuety: Queuety, as_json: bool) -> None:
    """List the schedules, with their next ticks."""
    found = queuety.list_schedules()
    if as_json:
        output.print_json(found)
    elif found:
        _print(found)
    else:
        output.note("There is no schedule. One that is declared in code appears when a worker starts.")


def _print(found: Sequence[ScheduleStatus]) -> None:
    rows = []
    for one in found:
        next_at = "paused" if one.paused else one.next_at and one.next_at.isoformat(" ", "seconds")
        counts = (one.behind, one.missed, one.last_workflow_id)
        rows.append(
            (one.key, one.workflow, timing(one), next_at, *counts, "code" if one.declared else "call")
        )
    output.print_rows(_HEADERS, rows)


def _command(name: str) -> Callable[[Callable[..., None]], click.Command]:
    return lambda function: click.command(name)(click.argument("key")(json_option(function)))


def _show(queuety: Queuety, key: str, as_json: bool) -> None:
    found = Admin(queuety).inspector.schedule(key)
    if as_json:
        output.print_json(found)
    else:
        _print([found])


def _report(as_json: bool, sentence: str, **fields: object) -> None:
    if as_json:
        output.print_json(fields)
    else:
        click.echo(output.printable(sentence))


@_command("pause-schedule")
@pass_queuety
def pause(queuety: Queuety, key: str, as_json: bool) -> None:
    """Stop a schedule's ticks. Its runs go on."""
    queuety.pause_schedule(key)
    _show(queuety, key, as_json)


@_command("resume-schedule")
@pass_queuety
def resume(queuety: Queuety, key: str, as_json: bool) -> None:
    """Let a paused schedule tick again, from now."""
    queuety.resume_schedule(key)
    _show(queuety, key, as_json)


@_command("delete-schedule")
@yes_option
@pass_queuety
def delete(queuety: Queuety, key: str, yes: bool, as_json: bool) -> None:
    """Delete a schedule that was made at run time."""
    workflow = Admin(queuety).inspector.schedule(key).workflow
    if not yes:
        confirm(output.printable(f"Delete the schedule {key!r} of {workflow!r}?"))
    queuety.delete_schedule(key)
    _report(as_json, f"Deleted the schedule {key!r}.", deleted=key)


@_command("trigger-schedule")
@pass_queuety
def trigger(queuety: Queuety, key: str, as_json: bool) -> None:
    """Start a schedule's workflow now."""
    with as_operator():
        run_id = queuety.trigger_schedule(key)
    _report(as_json, f"Started workflow {run_id}.", workflow_id=run_id)


@_command("backfill-schedule")
@click.argument("start", type=Typed(parsing.local_moment))
@click.argument("end", type=Typed(parsing.local_moment))
@pass_queuety
def backfill(queuety: Queuety, key: str, start: datetime, end: datetime, as_json: bool) -> None:
    """Run the past ticks that have no run.

    They are those from START to before END, which are in the schedule's time zone unless they have an offset.
    """
    number = Admin(queuety).backfill(key, start, end)
    _report(as_json, f"Queued {output.counted(number, 'tick')}.", queued=number)


COMMANDS = [schedules, pause, resume, delete, trigger, backfill]
