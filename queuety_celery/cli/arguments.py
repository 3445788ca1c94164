"""What several commands take: a run, a step, JSON, and a yes."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ..admin import Admin
from ..client import Queuety
from ..errors import QueuetyError
from ..values import parsing
from . import output
from .exits import Exit, Failure

_KEY = "key:"

JSON_FILE = click.Path(exists=True, dir_okay=False, allow_dash=True)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
yes_option = click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")


class Typed(click.ParamType):  # type: ignore[type-arg]  # older releases of click take no argument
    """An option that one of the functions of ``parsing`` reads."""

    name = "text"

    def __init__(self, parse: Callable[[str], Any]) -> None:
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except QueuetyError as error:
            self.fail(output.printable(str(error)), param, ctx)


class OneOf(click.Choice):  # type: ignore[type-arg]  # as above
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return Typed(functools.partial(parsing.choice, options=self.choices)).convert(value, param, ctx)


def find_run(queuety: Queuety, given: str) -> int:
    """The id of ``42`` or of ``key:order-1234``."""
    if (number := parsing.whole_number(given)) is not None:
        return number
    key = given.removeprefix(_KEY)
    if key == given or not key:
        raise click.UsageError(
            f"{output.one_line(given, 60)!r} is not a valid integer id. "
            "Name a run by its id, as in 42, or by its idempotency key, as in key:order-1234."
        )
    found = queuety.list_workflows(idempotency_key=key)
    if not found:
        message = f"No run has the key {key!r}. Check its case and spaces; or the run was purged."
        raise Failure(message, Exit.NOT_FOUND)
    if len(found) > 1:
        choices = ", ".join(f"{run.workflow_id} ({run.name}, {run.status})" for run in found)
        raise Failure(f"Several workflows have a run with the key {key!r}. Use an id: {choices}.", Exit.USAGE)
    return found[0].workflow_id


def find_step(queuety: Queuety, run_id: int, given: str) -> int | str:
    """A step's name wins over an index that is spelled the same."""
    index = parsing.whole_number(given)
    return (
        given if index is None or given in Admin(queuety).inspector.run(run_id).definition.index_of else index
    )


def parse_json(raw: bytes, source: str, parse: Callable[[bytes, str], Any] = parsing.value) -> Any:
    try:
        return parse(raw, source)
    except QueuetyError as error:
        raise Failure(str(error), Exit.USAGE) from None


def read_json(path: str, parse: Callable[[bytes, str], Any] = parsing.value) -> Any:
    if path == "-":
        return parse_json(sys.stdin.buffer.read() if sys.stdin else b"", "Standard input", parse)
    return parse_json(Path(path).read_bytes(), path, parse)


def data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives the command ``data``, from either option. Goes below ``pass_queuety``."""

    @click.option("--data", metavar="JSON", help="""The data, as in '{"amount": 5}'.""")
    @click.option("--data-file", type=JSON_FILE, help="A JSON file with the data, or - for stdin.")
    @functools.wraps(command)
    def with_data(queuety: Queuety, data: str | None, data_file: str | None, **others: Any) -> None:
        if data is not None and data_file is not None:
            raise click.UsageError("Give --data or --data-file, not both.")
        if data is not None:
            value = parse_json(data.encode("utf-8", "surrogateescape"), "--data")
        else:
            value = None if data_file is None else read_json(data_file)
        command(queuety, data=value, **others)

    return with_data


def confirm(question: str) -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise Failure(f"{question} There is no terminal to ask on. Add --yes to go ahead.", Exit.USAGE)
    if not click.confirm(question, err=True):
        raise Failure("Nothing was changed.")
