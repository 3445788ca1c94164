"""Commands that show one run."""

import os
from functools import partial
from pathlib import Path

import click

from ..admin import Admin
from ..builder import WorkflowBuilder
from ..client import Queuety
from ..errors import DefinitionError
from ..inspection import following, redacted
from ..inspection.graph import mermaid
from ..model import Artifact
from ..values import codec
from . import events, output
from .app import pass_queuety
from .arguments import find_run, find_step, json_option
from .exits import Exit, Failure
from .status import MOST_JOBS, job_fields, status_fields

output_option = click.option(
    "-o", "--output", "path", type=click.Path(dir_okay=False, path_type=Path), help="Write to this file."
)


@click.command()
@click.argument("run")
@click.option("--full", is_flag=True, help="Shorten nothing, and add the budget.")
@json_option
@pass_queuety
def status(queuety: Queuety, run: str, full: bool, as_json: bool) -> None:
    """Show where a run is, what holds it up, and what to do."""
    found = Admin(queuety).status(find_run(queuety, run))
    reader = Admin(queuety).inspector.run(found.workflow_id)
    if as_json:
        jobs = [job_fields(job) for job in reader.jobs(MOST_JOBS)]
        output.print_json({**vars(found), "jobs": jobs, "explanation": reader.explain()})
    else:
        output.print_fields(status_fields(found, reader, full=full))


@click.command()
@click.argument("run")
@click.option("--full", is_flag=True, help="Add outputs and tracebacks.")
@json_option
@pass_queuety
def timeline(queuety: Queuety, run: str, full: bool, as_json: bool) -> None:
    """Show a run's events, with their Celery task ids."""
    redactor = Admin(queuety).redactor
    found = [redacted.event(redactor, one) for one in queuety.workflow_timeline(find_run(queuety, run))]
    if as_json:
        output.print_json(found)
    else:
        events.print_timeline(found, full=full)


@click.command("state-at")
@click.argument("run")
@click.argument("step")
@json_option
@pass_queuety
def state_at(queuety: Queuety, run: str, step: str, as_json: bool) -> None:
    """Show the state right after STEP, a name or an index."""
    run_id = find_run(queuety, run)
    state = Admin(queuety).redactor.value(queuety.workflow_state_at(run_id, find_step(queuety, run_id, step)))
    if as_json:
        output.print_json(state)
    else:
        click.echo(output.cell(codec.shown(state)).plain)


@click.command()
@click.argument("run")
@click.argument("key", required=False)
@output_option
@json_option
@pass_queuety
def artifacts(queuety: Queuety, run: str, key: str | None, path: Path | None, as_json: bool) -> None:
    """List a run's artifacts, or show the one called KEY."""
    if path and (key is None or as_json):
        raise click.UsageError("--output saves one artifact's content. Give its KEY, and leave --json out.")
    run_id, redact = find_run(queuety, run), partial(redacted.artifact, Admin(queuety).redactor)
    if key is None:
        _list_artifacts([redact(one) for one in queuety.workflow_artifacts(run_id)], as_json)
    elif (found := queuety.workflow_artifact(run_id, key)) is None:
        message = f"Workflow {run_id} has no artifact {key!r}. Leave KEY out to list them."
        raise Failure(message, Exit.NOT_FOUND)
    elif path:
        _save_privately(path, _as_file(redact(found).content))
    elif as_json:
        output.print_json(redact(found))
    else:
        click.echo(output.cell(codec.shown(redact(found).content)).plain)


def _save_privately(path: Path, data: bytes) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if path.is_file():  # it may have been there, and readable by all
            path.chmod(0o600)
        file.write(data)


def _as_file(content: object) -> bytes:
    if isinstance(content, bytes):
        return content
    return codec.to_bytes(content if isinstance(content, str) else output.to_json(content, indent=2) + "\n")


def _list_artifacts(found: list[Artifact], as_json: bool) -> None:
    if as_json:
        output.print_json(found)
        return
    headers = ["KEY", "KIND", "BYTES", "STEP", "UPDATED"]
    rows = [
        [a.key, a.kind, len(_as_file(a.content)), a.step_name, output.moment(a.updated_at)] for a in found
    ]
    if rows:
        output.print_rows(headers, rows)
    else:
        output.note("The run has no artifacts.")


def find_template(queuety: Queuety, name: str) -> WorkflowBuilder:
    try:
        return Admin(queuety).template(name)
    except DefinitionError as error:
        raise Failure(str(error), Exit.NOT_FOUND) from None


@click.command()
@click.argument("run", required=False)
@click.option("--template", metavar="NAME", help="Draw a registered template in place of a run.")
@pass_queuety
def graph(queuety: Queuety, run: str | None, template: str | None) -> None:
    """Print a run or a template as a Mermaid flowchart."""
    if run is not None and template is None:
        reader = Admin(queuety).inspector.run(find_run(queuety, run))
        chart = mermaid(reader.definition, following.step_marks(reader.view))
    elif template is not None and run is None:
        chart = mermaid(Admin(queuety).definition_of(find_template(queuety, template)))
    else:
        raise click.UsageError("Give either RUN or --template NAME.")
    click.echo(output.printable(chart))


@click.command()
@click.argument("run")
@output_option
@click.option(
    "--plaintext", is_flag=True, help="Do not encrypt it, so that it can be replayed without the key."
)
@pass_queuety
def export(queuety: Queuety, run: str, path: Path | None, plaintext: bool) -> None:
    """Print a whole run as JSON that replay takes."""
    document = queuety.export_workflow(find_run(queuety, run), plaintext=plaintext)
    if Admin(queuety).redactor and "encrypted" not in document:
        output.note("An export must be whole to be replayed, so it has the values that are hidden elsewhere.")
    if path is None or path == Path("-"):
        output.print_json(document)
    else:
        _save_privately(path, _as_file(document))
