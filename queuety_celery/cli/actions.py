"""Commands that start or change one run. Each ends by saying what that run's status is now."""

import functools
from collections.abc import Callable
from typing import Any

import click

from ..admin import Admin
from ..client import Queuety
from ..values import parsing
from . import output, status
from .app import as_operator, pass_queuety
from .arguments import JSON_FILE, data_options, find_run, find_step, json_option, read_json
from .runs import find_template

signal_option = click.option("--signal", metavar="NAME", help="The signal, if not the gate's own.")


def print_status(queuety: Queuety, run_id: int, as_json: bool) -> None:
    run = queuety.workflow_status(run_id)
    if as_json:
        output.print_json(status.summary(run))
    else:
        click.echo(status.sentence(run))


def action(change: Callable[..., int | None]) -> Callable[..., None]:
    """``change`` gets the id of RUN, if it has that argument. It returns the id of any run that it makes."""

    @json_option
    @functools.wraps(change)
    def command(queuety: Queuety, as_json: bool, **arguments: Any) -> None:
        if "run" in arguments:
            arguments["run"] = find_run(queuety, arguments["run"])
        with as_operator():
            made = change(queuety, **arguments)
        print_status(queuety, made or arguments["run"], as_json)

    return command


@click.command("run")
@click.argument("template")
@click.option("--key", help="An idempotency key. If a run has it already, no other starts.")
@click.option(
    "--any-payload", is_flag=True, help="Take the run that has the key even if its payload differs."
)
@pass_queuety
@data_options
@action
def run_template(queuety: Queuety, template: str, key: str | None, any_payload: bool, data: Any) -> int:
    """Start a registered template. The data is its payload."""
    builder = find_template(queuety, template)
    return (builder if key is None else builder.idempotency_key(key, any_payload=any_payload)).dispatch(data)


@click.command()
@click.argument("run")
@click.argument("name")
@click.option("--signal-id", help="A second signal with this name and id is ignored.")
@pass_queuety
@data_options
@action
def signal(queuety: Queuety, run: int, name: str, signal_id: str | None, data: Any) -> None:
    """Send a run the signal NAME."""
    queuety.signal(run, name, Admin(queuety).fitted(run, data, insists=False), signal_id=signal_id)


def _answer(name: str, text: str) -> click.Command:
    @click.command(name, help=text)
    @click.argument("run")
    @signal_option
    @click.option(
        "--gate", help="Its id from status, or its step's name. Needed if there are several, or in a loop."
    )
    @click.option("--comment", help="Why. It is shown in the timeline.")
    @pass_queuety
    @data_options
    @action
    def answer(
        queuety: Queuety, run: int, signal: str | None, gate: str | None, comment: str | None, data: Any
    ) -> None:
        Admin(queuety).answer(run, name, data, signal, gate, comment)

    return answer


def _plain(name: str, method: Callable[[Queuety, int], int | None], text: str) -> click.Command:
    @click.command(name, help=text)
    @click.argument("run")
    @pass_queuety
    @action
    def plain(queuety: Queuety, run: int) -> int | None:
        return method(queuety, run)

    return plain


@click.command()
@click.argument("run")
@click.argument("step")
@pass_queuety
@action
def rewind(queuety: Queuety, run: int, step: str) -> None:
    """Go back to just after STEP. Later steps run again; none is undone."""
    queuety.rewind_workflow(run, find_step(queuety, run, step))


@click.command()
@click.argument("file", type=JSON_FILE)
@pass_queuety
@action
def replay(queuety: Queuety, file: str) -> int:
    """Make a new run that goes on from an export. FILE may be - for stdin."""
    return queuety.replay_workflow(read_json(file, parsing.document))


COMMANDS = [
    run_template,
    signal,
    _answer("approve", "Approve at one gate of a run."),
    _answer("reject", "Reject at one gate of a run."),
    _answer("input", "Give a run the input that it waits for."),
    _plain("fork", Queuety.fork_workflow, "Start an independent copy at the run's current step."),
    rewind,
    replay,
]
