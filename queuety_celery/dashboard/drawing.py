"""Laying out a run's steps for the SVG: a column of boxes, with jumps as arrows beside it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise, zip_longest

from ..definition import Definition
from ..inspection.fan_outs import FanOut
from ..inspection.route import Route
from ..inspection.route import read as read_route
from ..inspection.run_reader import RunReader
from ..inspection.undoing import Record
from ..inspection.undoing import read as read_undoing
from ..model import WorkflowStatus
from ..steps.base import Step
from ..steps.choose import Choose
from ..steps.delay import Delay
from ..steps.for_each import ForEach
from ..steps.parallel import Parallel
from ..steps.signals import WaitForSignal
from ..steps.waiting import Waiting
from .formats import duration, span, words, wrap

MOST_STEPS = 60
_MOST_PARTS = 6
_BOX_WIDTH, _END_HEIGHT, _PART_HEIGHT, _BAR_HEIGHT, _GAP, _LANE = 290, 26, 24, 14, 20, 22
_MOST_LANES = 4
_LINE = 15
# A step that completed several times takes the first of these that any of its passes has.
_UNDO_STATES = {
    "held": "in_doubt",
    "unsure": "in_doubt",
    "failed": "undo_failed",
    "running": "undoing",
    "done": "undone",
}
# How a step ends that neither times out nor fails.
_ORDINARY = {"completed", "skipped", "interrupted"}
_KINDS = {"then": "", "workflows": "wait for runs", "run_workflow": "child", "start_workflows": "start"}
_STATES = dict.fromkeys([WorkflowStatus.WAITING_FOR_SIGNAL, WorkflowStatus.WAITING_FOR_WORKFLOWS], "waiting")


@dataclass(frozen=True)
class Part:
    name: str
    state: str = ""

    @cached_property
    def lines(self) -> list[str]:
        return wrap(self.name, 26 if self.state else 38)

    @property
    def height(self) -> int:
        return _PART_HEIGHT + (len(self.lines) - 1) * _LINE


@dataclass
class Box:
    name: str
    state: str
    about: str = ""
    figure: str = ""
    parts: list[Part] = field(default_factory=list)
    """A parallel step's branches with how they ended, or a child's steps."""
    fan: FanOut | None = None
    is_end: bool = False
    top: int = 0

    @cached_property
    def name_lines(self) -> list[str]:
        return wrap(self.name, 22)

    @cached_property
    def about_lines(self) -> list[str]:
        return wrap(self.about, 38 - len(self.figure))

    @property
    def about_top(self) -> int:
        return 24 + len(self.name_lines) * _LINE

    def part_top(self, place: int) -> int:
        above = sum(part.height for part in self.parts[:place])
        return self.about_top + len(self.about_lines) * _LINE - 7 + above

    @property
    def height(self) -> int:
        if self.is_end:
            return _END_HEIGHT
        return self.part_top(len(self.parts)) + 3 + (_BAR_HEIGHT if self.fan and self.fan.total else 0)


@dataclass(frozen=True)
class Arrow:
    path: str
    taken: bool
    label: str = ""
    label_at: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Drawing:
    boxes: list[Box]
    arrows: list[Arrow]
    width: int
    height: int
    shown: range
    box_width: int = _BOX_WIDTH
    line_height: int = _LINE


def _undoing(record: Record) -> dict[str, str]:
    """The state of each step that compensation has reached."""
    states = reversed(_UNDO_STATES.items())
    return {step: state for status, state in states for step, its in record.by_step.items() if status in its}


def draw(run: RunReader, route: Route, undone: Record, fans: Mapping[int, FanOut], *, whole: bool) -> Drawing:
    steps, undoing = run.definition.steps, _undoing(undone)
    order = [*run.definition.layout.order, len(steps)]
    start = max(min(order.index(run.step) - MOST_STEPS // 2, len(steps) - MOST_STEPS), 0)
    shown = range(len(steps)) if whole else range(start, min(start + MOST_STEPS, len(steps)))
    boxes = {
        index: _box(run, route, index, undoing.get(steps[index].name), fans.get(index))
        for index in order[shown.start : shown.stop]
    }
    if shown.stop == len(steps):
        reached = run.status is WorkflowStatus.COMPLETED
        boxes[len(steps)] = Box("end", "completed" if reached else "pending", is_end=True)
    is_settled = run.is_over and run.is_undone
    behind = {index for index in boxes if is_settled or run.definition.layout.precedes(index, run.step)}
    return _arrange(run.definition, route, boxes, shown, behind)


def draw_definition(definition: Definition) -> Drawing:
    steps, boxes = definition.steps, {}
    for index in definition.layout.order:
        step = steps[index]
        boxes[index] = Box(step.title, "", _about(definition, step), parts=_inner_steps(definition, step))
    boxes[len(steps)] = Box("end", "", is_end=True)
    return _arrange(definition, Route(), boxes, range(len(steps)), set())


def _arrange(
    definition: Definition, route: Route, boxes: dict[int, Box], shown: range, behind: set[int]
) -> Drawing:
    """``behind`` has the steps that can no longer time out."""
    steps, top = definition.steps, 2
    for box in boxes.values():
        box.top, top = top, top + box.height + _GAP
    middle = _BOX_WIDTH // 2
    arrows = []
    for index, below in pairwise(boxes):
        if steps[index].falls_through and definition.step_after(index, None) == below:
            path = f"M{middle} {boxes[index].top + boxes[index].height}v{_GAP - 2}"
            arrows.append(Arrow(path, _went(route, index, below, _ORDINARY)))
    jumps = _jumps(definition, route, boxes, behind)
    width = _BOX_WIDTH + 4 + _LANE * min(len(jumps), _MOST_LANES) + (14 if jumps else 0)
    return Drawing(list(boxes.values()), arrows + jumps, width, top - _GAP + 2, shown)


def _jumps(definition: Definition, route: Route, boxes: dict[int, Box], behind: set[int]) -> list[Arrow]:
    """Those that the steps declare, and those that a handler chose with ``_next_step``."""
    below = dict(pairwise([*definition.layout.order, len(definition.steps)]))
    reasons: dict[tuple[int, int], dict[str, bool]] = {}
    for source in boxes.keys() - {len(definition.steps)}:
        for target, why, taken in _exits(definition, route, source, below[source], source in behind):
            reasons.setdefault((source, target), {})[why] = taken
    drawn = [move for move in sorted(reasons) if move[1] in boxes]
    arrows = []
    for number, (source, target) in enumerate(sorted(drawn, key=lambda move: abs(move[0] - move[1]))):
        lane = _BOX_WIDTH + _LANE * (number % _MOST_LANES + 1)
        start, end = boxes[source].top + 34, boxes[target].top + 13
        turn = 8 if end > start else -8
        path = f"M{_BOX_WIDTH} {start}H{lane - 8}q8 0 8 {turn}"
        path += f"V{end - turn}q0 {turn} -8 {turn}H{_BOX_WIDTH + 2}"
        label_at = (lane + 4, (start + end) // 2)
        whys = reasons[source, target]
        true = [why for why, taken in whys.items() if taken]
        arrows.append(Arrow(path, bool(true), ", ".join(true or whys), label_at))
    return arrows


def _went(route: Route, source: int, target: int, endings: set[str]) -> bool:
    return bool(route.moves.get((source, target), set()) & endings)


def _exits(
    definition: Definition, route: Route, source: int, below: int, is_behind: bool
) -> list[tuple[int, str, bool]]:
    """Where the step leads other than straight down, why, and whether the run went there for that reason."""
    step = definition.steps[source]
    declared = step.targets()
    endings = [_ORDINARY] * (len(declared) - len(step.error_routes)) + [{"failed"}] * len(step.error_routes)
    if isinstance(step, Waiting) and step.on_timeout:
        endings[0] = {"timed_out"}
    ways = [
        (definition.step_after(source, str(target)), why, how)
        for (why, target), how in zip(declared, endings, strict=True)
        if not definition.layout.cancels(str(target))
    ]
    following = definition.step_after(source, None) if step.falls_through else None
    if following is not None and following != below:
        ways.append((following, "next", _ORDINARY))  # past its own detours, or out of one
    exits = [
        (target, why, taken)
        for target, why, how in ways
        if (taken := _went(route, source, target, how)) or not (is_behind and how == {"timed_out"})
    ]
    for (start, target), made in route.moves.items():
        if start == source:
            known = [how for place, _, how in ways if place == target]
            if made.difference(*known, _ORDINARY if target == following else ()):
                exits.append((target, "jump", True))
    return exits


def _box(run: RunReader, route: Route, index: int, undoing: str | None, fan: FanOut | None) -> Box:
    step, state = run.definition.steps[index], undoing or _state(run, route, index)
    box = Box(step.title, state, _about(run.definition, step), parts=_parts(run, index, state))
    if fan and fan.total is not None and (run.branches if index == run.step else state != "ran_earlier"):
        box.fan, box.figure = fan, f"{fan.succeeded:,} of {fan.total:,}"
        if fan.failed and state in ("completed", "skipped"):
            box.state = "with_failures"
            box.about += " · skipped" * (state == "skipped")
        if route.passes[index] > 1:
            box.about += f" · {_passes(route, index)}"
    elif index == run.step and route.entered_at:
        box.figure = span((run.finished_at or run.now) - route.entered_at)
    elif route.passes[index] > 1:
        box.figure = _passes(route, index)
    elif index in route.took:
        box.figure = span(route.took[index])
    return box


def _passes(route: Route, index: int) -> str:
    return f"{route.passes[index]:,}{'' if route.is_whole else '+'} passes"


def _state(run: RunReader, route: Route, index: int) -> str:
    if index == run.step:
        sleeping = run.status is WorkflowStatus.RUNNING and run.is_in_delay
        return "sleeping" if sleeping else _STATES.get(run.status, run.status.value)
    is_ahead = run.definition.layout.precedes(run.step, index)
    if route.passes[index]:
        return "ran_earlier" if is_ahead else route.left[index]
    if is_ahead:
        return "pending" if run.is_live or not run.is_undone else "not_run"
    return "inherited" if index < route.forked_at else "skipped" if route.is_whole else "passed"


def _short(handler: str) -> str:
    return handler.rpartition(".")[2]


def _about(definition: Definition, step: Step) -> str:
    detail = ", ".join(map(_short, step.handlers()))
    if child := definition.children.get(step.name):
        detail = child.plan.name
    elif isinstance(step, Parallel):
        detail = f"{len(step.branches)} branches"
    elif isinstance(step, ForEach):
        detail = step.items_key
    elif isinstance(step, Choose):
        detail = detail or ".".join(step.path)
    elif isinstance(step, Delay):
        detail = f"until {step.until_key}" if step.until_key else duration(step.seconds)
    elif isinstance(step, WaitForSignal):
        detail = ", ".join(name for name in step.signals if name != step.kind)
    about = " · ".join(filter(None, [_KINDS.get(step.kind, words(step.kind)), detail]))
    if why := definition.layout.jumps(definition.index_of[step.name]).get(None):
        about += " · cancel" if why == step.kind else f" · {why}: cancel"
    return f"{about} · undo: {_short(step.compensation)}" if step.compensation else about


def _parts(run: RunReader, index: int, state: str) -> list[Part]:
    step = run.definition.steps[index]
    legs = run.definition.legs.get(step.name, {})
    if isinstance(step, Parallel):
        names = [
            _short(one) if isinstance(one, str) else f"leg · {legs[place].plan.name}"
            for place, one in enumerate(step.branches)
        ]
        outcomes = ["completed"] * len(names) if state == "completed" else []
        if run.branches and index == run.step:
            # The run may have left the step since it was read, and its branch rows are then gone.
            outcomes = run.branch_outcomes(_MOST_PARTS)[: len(names)]
            outcomes = [one if run.is_live or one != "pending" else "unfinished" for one in outcomes]
        return _some([Part(*part) for part in zip_longest(names, outcomes, fillvalue="")])
    if index == run.step and (child := run.child()):
        route, undoing = read_route(child.view, None), _undoing(read_undoing(child.view))
        order, steps = child.definition.layout.order, child.definition.steps
        parts = [
            Part(steps[one].title, undoing.get(steps[one].name) or _state(child, route, one)) for one in order
        ]
        return _some(parts, [*order, len(steps)].index(child.step))
    return _inner_steps(run.definition, step)


def _inner_steps(definition: Definition, step: Step) -> list[Part]:
    """With no one run of a child or a leg to read, nothing is said about how its steps went."""
    inner = definition.children.get(step.name) or definition.legs.get(step.name, {}).get(0)
    return _some([Part(f"{one.title} · {_about(inner, one)}") for one in inner.steps]) if inner else []


def _some(parts: list[Part], around: int = 0) -> list[Part]:
    if len(parts) <= _MOST_PARTS:
        return parts
    start = max(min(around - 2, len(parts) - _MOST_PARTS + 1), 0)
    stop = start + _MOST_PARTS - 1
    earlier = [Part(f"{start:,} earlier")] if start else []
    later = [Part(f"and {len(parts) - stop:,} more")] if stop < len(parts) else []
    return [*earlier, *parts[start:stop], *later]
