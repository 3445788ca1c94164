"""Timeline events as lines: indented for a terminal, one row each for a pipe."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from ..model import WorkflowEvent
from . import output

_HEADERS = ("TIME", "EVENT", "STEP", "ATTEMPT", "SECONDS", "TASK", "WORKER", "ACTOR", "DETAIL")
_INDENT = len("00:00:00  ")
_MOST_BRANCHES = 10


def _step(event: WorkflowEvent) -> str:
    return output.one_line(event.step_name) + ("" if event.branch is None else f"[{event.branch}]")


def print_event_row(event: WorkflowEvent, *, full: bool = False) -> None:
    when = event.created_at.isoformat(timespec="milliseconds")
    facts = (event.attempt, event.duration, event.task_id, event.worker, event.actor)
    extras = [None if event.output is None else output.compact(event.output), event.traceback] if full else []
    # A skip has the error that it passed over, but its reason is the news.
    detail = event.note or event.error if event.kind == "step_skipped" else event.error or event.note
    output.print_row([when, event.kind, _step(event), *facts, detail, *extras])


class EventPrinter:
    def __init__(self, console: Console, *, full: bool = False) -> None:
        self._console = console
        self._full = full
        self._day = ""

    def print(self, event: WorkflowEvent) -> None:
        if (day := f"{event.created_at:%Y-%m-%d} (UTC)") != self._day:
            self._console.print(Text(day, "bold"))
            self._day = day
        facts = [
            _step(event),
            event.attempt and event.attempt > 1 and f"attempt {event.attempt}",
            event.duration is not None and f"{event.duration:.3f} s",
            event.note,
            event.actor and f"by {event.actor}",
        ]
        time = (f"{event.created_at:%H:%M:%S}  ", "dim")
        kind = (f"{output.one_line(event.kind):<22}  ", output.colour_of(event.kind))
        rest = "  ".join(output.one_line(fact) for fact in facts if fact)
        self._console.print(Text.assemble(time, kind, rest))
        for detail in self._details(event):
            self._console.print(Padding.indent(detail, _INDENT))

    def _details(self, event: WorkflowEvent) -> Iterator[Text]:
        if event.task_id:
            yield Text(output.one_line(f"task {event.task_id} on {event.worker}"), "dim")
        if self._full and event.output not in (None, {}):
            yield Text(f"output {output.compact(event.output)}")
        if self._full and event.before:
            yield Text(f"before {output.compact(event.before)}")
        if self._full and event.traceback:
            yield Text(output.printable(event.traceback.rstrip()), "red")
        elif event.error:
            yield Text(output.one_line(event.error, None if self._full else 300), "red")


def print_timeline(events: Sequence[WorkflowEvent], *, full: bool) -> None:
    console = output.terminal()
    if console is None:
        output.print_row([*_HEADERS, *(["OUTPUT", "TRACEBACK"] if full else [])])
        for event in events:
            print_event_row(event, full=full)
        return
    printer, hidden = EventPrinter(console, full=full), 0
    seen: Counter[tuple[int | None, str]] = Counter()
    for event in events:
        seen[event.step_index, event.kind] += event.branch is not None
        if event.branch is not None and seen[event.step_index, event.kind] > _MOST_BRANCHES:
            hidden += 1
        else:
            printer.print(event)
    if hidden:
        console.print(Text(f"Not shown: {hidden:,} more of branches. A pipe or --json gets them all.", "dim"))
