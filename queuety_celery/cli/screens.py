"""The three ways in which ``watch`` shows a run: on a terminal, in a pipe, and as JSON lines."""

from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import click
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from ..inspection.run_reader import BranchCounts
from ..model import Explanation, WorkflowEvent, WorkflowState, WorkflowUpdate
from . import events, output
from .status import sentence, summary

_MARGIN = "| "


@dataclass(frozen=True)
class StatusUpdate:
    run: WorkflowState
    explanation: Explanation
    words: str
    branches: BranchCounts | None


class Screen:
    """Plain lines, for a pipe or a log."""

    def __init__(self) -> None:
        self._in_line = False
        self._last: object = None

    def event(self, event: WorkflowEvent) -> None:
        self._end_line()
        events.print_event_row(event)

    def chunk(self, chunk: WorkflowUpdate) -> None:
        # The margin keeps streamed text from passing for an event.
        for piece in output.printable(chunk.text or "").splitlines(keepends=True):
            click.echo(piece if self._in_line else _MARGIN + piece, nl=False)
            self._in_line = not piece.endswith("\n")

    def status(self, now: StatusUpdate) -> None:
        run, explanation = now.run, now.explanation
        facts = [run.status, run.current_step_name, now.words, explanation.cause, explanation.message]
        if facts != self._last and not self._in_line:
            self._last = facts
            moment = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
            output.print_row([moment, "status", *facts])

    def end(self, run: WorkflowState, explanation: Explanation) -> None:
        pass

    def close(self) -> None:
        self._end_line()

    def _end_line(self) -> None:
        if self._in_line:
            self._in_line = False
            click.echo()


class JsonScreen(Screen):
    def _print(self, kind: str, values: dict[str, Any]) -> None:
        click.echo(output.to_json({"type": kind, **values}))

    def event(self, event: WorkflowEvent) -> None:
        self._print("event", vars(event))

    def chunk(self, chunk: WorkflowUpdate) -> None:
        self._print("chunk", {"step_name": chunk.step_name, "text": chunk.text})

    def status(self, now: StatusUpdate) -> None:
        self.end(now.run, now.explanation)

    def end(self, run: WorkflowState, explanation: Explanation) -> None:
        facts = {"waiting_for": run.waiting_for, "progress": run.progress, "explanation": explanation}
        values = {**summary(run), **facts}
        if values != self._last:
            self._last = values
            self._print("status", values)


class TerminalScreen(Screen):
    """Finished lines scroll up. The unfinished one and the run's status are redrawn below them."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console
        self._events = events.EventPrinter(console)
        self._pending = ""
        self._footer: list[RenderableType] = []
        self._live = Live(console=console, transient=True, get_renderable=self._bottom, refresh_per_second=10)
        self._live.start()

    def _bottom(self) -> RenderableType:
        return Group(*([Text(_MARGIN + self._pending)] if self._pending else []), *self._footer)

    def event(self, event: WorkflowEvent) -> None:
        self._end_line()
        self._events.print(event)

    def chunk(self, chunk: WorkflowUpdate) -> None:
        *lines, pending = (self._pending + output.printable(chunk.text or "")).split("\n")
        width = max(self._console.width - len(_MARGIN), 1)
        while len(pending) > width:
            cut = pending.rfind(" ", 0, width) + 1 or width
            lines.append(pending[:cut])
            pending = pending[cut:]
        self._pending = pending
        if lines:
            self._console.print(Text("\n".join(_MARGIN + line for line in lines)))

    def status(self, now: StatusUpdate) -> None:
        footer: list[RenderableType] = [Text(sentence(now.run), "bold")]
        footer += [Text(output.one_line(now.explanation.message)), Text(output.one_line(now.words))]
        if now.branches:
            ended = now.branches.succeeded + now.branches.failed
            footer.append(ProgressBar(now.branches.total, ended, width=50))
        self._footer = footer

    def close(self) -> None:
        self._end_line()
        self._live.stop()

    def _end_line(self) -> None:
        if self._pending:
            line, self._pending = self._pending, ""
            self._console.print(Text(_MARGIN + line))


def choose(as_json: bool) -> Screen:
    if as_json:
        return JsonScreen()
    console = output.terminal()
    return TerminalScreen(console) if console else Screen()
