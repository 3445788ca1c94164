"""``limits`` and ``set-limit``."""

from collections.abc import Sequence

import click

from ..client import Queuety
from ..inspection.wording import path_words
from ..model import LimitStatus
from . import output
from .app import pass_queuety
from .arguments import json_option

_HEADERS = ("NAME", "CONCURRENCY", "RATE", "PER", "FAIR_BY", "RUNNING", "WAITING", "SET_BY", "BREAKER")


@click.command()
@json_option
@pass_queuety
def limits(queuety: Queuety, as_json: bool) -> None:
    """List the limits, with how many run and wait."""
    found = queuety.list_limits()
    if as_json:
        output.print_json(found)
    elif found:
        _print(found)
    else:
        output.note("No limit is declared.")


@click.command("set-limit")
@click.argument("name")
@click.option(
    "--concurrency", type=click.IntRange(0), metavar="N", help="How many at once. 0 holds everything."
)
@click.option("--rate", help="Such as 10/s, 100/m or 5/h.")
@click.option("--clear", is_flag=True, help="Go back to the numbers in the code.")
@json_option
@pass_queuety
def set_limit(
    queuety: Queuety, name: str, concurrency: int | None, rate: str | None, clear: bool, as_json: bool
) -> None:
    """Override a limit's numbers for all workers."""
    # A forgotten option must not end an override that is holding work back.
    if clear != (concurrency is None and rate is None):
        raise click.UsageError("Give --concurrency or --rate, or else --clear.")
    queuety.set_limit(name, concurrency=concurrency, rate=rate)
    (found,) = (limit for limit in queuety.list_limits() if limit.name == name)
    if as_json:
        output.print_json(found)
    else:
        _print([found])


def _print(found: Sequence[LimitStatus]) -> None:
    rows = []
    for one in found:
        declared = (one.name, one.concurrency, one.rate, path_words(one.per), path_words(one.fair_by))
        state = ("override" if one.overridden else "code", "open" if one.open else None)
        rows.append((*declared, one.running, one.waiting, *state))
    output.print_rows(_HEADERS, rows)
