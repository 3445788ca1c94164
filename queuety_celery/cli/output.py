"""Printing users' data as text that a terminal cannot act on."""

import dataclasses
import json
import sys
from base64 import b64encode
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timezone
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ..inspection.wording import moment as moment
from ..values import codec

_UNITS = (("d", 86400), ("h", 3600), ("min", 60))
_FORMULA = ("=", "+", "-", "@")


def printable(text: str) -> str:
    if not text.isprintable():
        text = "".join(
            c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text
        )
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def one_line(value: Any, most: int | None = None) -> str:
    text = "" if value is None else str(value)
    if most is not None and len(text) > most:
        text = text[: most - 3] + "..."
    return printable(text).replace("\n", "\\n")


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return vars(value)
    if isinstance(value, date | time):
        return value.isoformat()
    return b64encode(value).decode() if isinstance(value, bytes) else str(value)


def to_json(value: Any, **options: Any) -> str:
    try:
        return json.dumps(value, default=_plain, **options)
    except ValueError:
        # State holds integers of any size, and by default Python prints none above 4,300 digits.
        limit = sys.get_int_max_str_digits()
        sys.set_int_max_str_digits(0)
        try:
            return json.dumps(value, default=_plain, **options)
        finally:
            sys.set_int_max_str_digits(limit)


def print_json(value: Any) -> None:
    """All ASCII, so that no shell's redirection can garble it."""
    click.echo(to_json(value, indent=2))


def compact(value: Any, most: int | None = None) -> str:
    return one_line(to_json(codec.shown(value), ensure_ascii=False), most)


def cell(value: Any) -> Text:
    if isinstance(value, Text):
        return value
    return Text(printable(value if isinstance(value, str) else to_json(value, ensure_ascii=False, indent=2)))


def note(message: str) -> None:
    """For the person, and out of the way of a pipe."""
    click.echo(printable(message), err=True)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def span(seconds: float) -> str:
    unit, size = next(((unit, size) for unit, size in _UNITS if seconds >= 2 * size), ("s", 1))
    return f"{max(seconds, 0) // size:.0f} {unit}"


def age(then: datetime) -> float:
    return (datetime.now(timezone.utc) - then).total_seconds()


def moment_from_now(then: datetime) -> str:
    seconds = age(then)
    return f"{moment(then)} ({f'{span(seconds)} ago' if seconds >= 0 else f'in {span(-seconds)}'})"


def colour_of(word: str) -> str:
    """Of a status, or of an event's kind."""
    if word.endswith(("failed", "missing")):
        return "red"
    if word.endswith("completed"):
        return "green"
    if word.startswith(("waiting", "paused")):
        return "yellow"
    return "magenta" if word == "cancelled" else "cyan"


def terminal() -> Console | None:
    console = Console(markup=False, emoji=False, highlight=False)
    return console if console.is_terminal else None


def progress_bar() -> Progress:
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    is_hidden = not console.is_terminal
    return Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=is_hidden)


def print_fields(fields: dict[str, Any]) -> None:
    shown = {name: cell(value) for name, value in fields.items() if value not in (None, "", [], {})}
    if console := terminal():
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold", no_wrap=True)
        table.add_column(overflow="fold")
        for name, text in shown.items():
            table.add_row(name, text)
        console.print(table)
        return
    width = max(map(len, shown)) + 2
    for name, text in shown.items():
        click.echo(name.ljust(width) + text.plain.replace("\n", "\n" + " " * width))


def print_row(values: Iterable[Any]) -> None:
    """Tabs and line breaks inside a value are escaped, and a spreadsheet takes no value for a formula."""
    cells = (
        f"'{one}" if isinstance(one, str) and one.lstrip().startswith(_FORMULA) else one for one in values
    )
    click.echo("\t".join(map(one_line, cells)))


def print_rows(headers: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    if console := terminal():
        print_table(console, headers, [[Text(one_line(value)) for value in row] for row in rows])
    else:
        for row in (headers, *rows):
            print_row(row)


def print_table(console: Console, headers: Sequence[str], rows: Sequence[Sequence[Text]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        # Half an id or half a status would mislead, so the other columns give way.
        table.add_column(header, overflow="fold", no_wrap=header in ("ID", "STATUS", "AGE"))
    for row in rows:
        table.add_row(*row)
    console.print(table)
