"""The commands that act on one run, or on all that a filter finds."""

from contextlib import closing
from typing import Any

import click

from .. import bulk
from ..admin import Admin
from ..bulk import Filter, Operation, Report
from ..client import Queuety
from ..model import WorkflowSummary
from . import output
from .actions import print_status
from .app import as_operator, pass_queuety
from .arguments import confirm, find_run, json_option, yes_option
from .exits import Exit, Failure
from .listing import filter_options, print_runs
from .mending import reason_option
from .runs import find_template

_PREVIEW = 10


def _command(operation: Operation) -> click.Command:
    @click.command(operation.name, help=f"{operation.help}\n\nGive RUN, or a filter for many runs.")
    @click.argument("run", required=False)
    @pass_queuety
    @filter_options
    @click.option("--dry-run", is_flag=True, help="List what the filter finds, and change nothing.")
    @yes_option
    @json_option
    def command(
        queuety: Queuety,
        run: str | None,
        wanted: Filter,
        dry_run: bool,
        yes: bool,
        as_json: bool,
        **options: Any,
    ) -> None:
        if (run is None) == (wanted == Filter()):
            raise click.UsageError("Give either RUN or a filter, such as --name checkout --status failed.")
        if run is None and options.get("held"):
            raise click.UsageError(
                "--held goes with one RUN, because each step in doubt needs its own decision."
            )
        if run is None:
            _on_filter(queuety, operation, wanted, options, dry_run=dry_run, yes=yes, as_json=as_json)
        elif dry_run:
            raise click.UsageError("--dry-run goes with a filter. To look at one run, use status.")
        else:
            run_id = find_run(queuety, run)
            if "template" in options:
                find_template(queuety, options["template"] or queuety.workflow_status(run_id).name)
            with as_operator():
                operation.call(queuety, run_id, **options)
            print_status(queuety, run_id, as_json)

    if operation.method == "retry_compensation":
        command.params.append(
            click.Option(["--held"], is_flag=True, help="Also run those whose step is in doubt.")
        )
    if operation.method == "upgrade_workflow":
        command.params.insert(1, click.Argument(["template"], required=False))
        command.help = f"{command.help} With RUN, TEMPLATE may name another workflow."
        reason_option(command)
    return command


def _on_filter(
    queuety: Queuety,
    operation: Operation,
    wanted: Filter,
    options: dict[str, Any],
    *,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    ids: set[int] = set()
    shown: list[WorkflowSummary] = []
    seen_at = None if yes else Admin(queuety).inspector.now()
    upgrade = bulk.UpgradePreview()
    for run in operation.candidates(queuety, wanted):
        if operation.method == "upgrade_workflow":
            upgrade.add(Admin(queuety), run)
            options["previewed"] = upgrade.targets
        ids.add(run.workflow_id)
        if not as_json and (dry_run or len(shown) < _PREVIEW):
            shown.append(run)
    report = Report(matched=sorted(ids))
    everything = output.counted(len(ids), "run")
    if shown and (dry_run or not yes):
        print_runs(shown)
        if len(ids) > len(shown):
            output.note(f"... and {len(ids) - len(shown):,} more. --dry-run lists them all.")
    for (name, old), sentences in upgrade.changes.items():
        output.note(f"{name}, from the definition {old[:10]}: {' '.join(sentences)}")
    if dry_run or not ids:
        if as_json:
            output.print_json(report)
        else:
            output.note(f"Would {operation.verb} {everything}." if ids else "No runs match.")
        return
    if not yes:
        confirm(f"{operation.verb.capitalize()} {everything}?")
    try:
        with (
            as_operator(),
            output.progress_bar() as bar,
            closing(bulk.apply(queuety, operation, wanted, report, seen_at, **options)) as applying,
        ):
            for _ in bar.track(applying, len(ids), description=operation.name):
                pass
    finally:  # after Ctrl-C or an outage, the operator most needs to know how far it got
        _print_report(operation, report, as_json)
    if report.refused:
        refused = output.counted(len(report.refused), "run")
        raise Failure(f"Could not {operation.verb} {refused}.", Exit.REFUSED)


def _print_report(operation: Operation, report: Report, as_json: bool) -> None:
    if as_json:
        output.print_json(report)
        return
    for refusal in report.refused:
        output.note(str(refusal["error"]))
    skipped = f" Skipped {len(report.skipped):,} that no longer matched." if report.skipped else ""
    matched = output.counted(len(report.matched), "run")
    click.echo(f"{operation.done} {len(report.changed):,} of {matched}.{skipped}")


COMMANDS = [_command(operation) for operation in bulk.OPERATIONS]
