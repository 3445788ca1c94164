"""Laying out a run's steps for the SVG: a column of boxes, with jumps as arrows beside it."""

from dataclasses import dataclass, field
from itertools import pairwise, zip_longest

from ..definition import Definition
from ..inspection.route import Route
from ..inspection.run_reader import BranchCounts, RunReader
from ..model import WorkflowStatus
from ..steps.base import Step
from ..steps.choose import Choose
from ..steps.delay import Delay
from ..steps.for_each import ForEach
from ..steps.parallel import Parallel
from ..steps.signals import WaitForSignal
from .formats import duration, span, words

MOST_STEPS = 60
_MOST_PARTS = 6
_BOX_WIDTH, _BOX_HEIGHT, _END_HEIGHT, _PART_HEIGHT, _BAR_HEIGHT, _GAP, _LANE = 290, 50, 26, 24, 14, 20, 22
_MOST_LANES = 4
_KINDS = {"then": "", "workflows": "wait for runs", "run_workflow": "child", "start_workflows": "start"}
_STATES = {
    WorkflowStatus.WAITING_FOR_SIGNAL: "waiting",
    WorkflowStatus.WAITING_FOR_WORKFLOWS: "waiting",
}


@dataclass
class Box:
    name: str
    state: str
    about: str = ""
    figure: str = ""
    parts: list[tuple[str, str]] = field(default_factory=list)
    """A parallel step's branches with how they ended, or a child's steps."""
    fan: BranchCounts | None = None
    is_end: bool = False
    top: int = 0

    @property
    def height(self) -> int:
        if self.is_end:
            return _END_HEIGHT
        return _BOX_HEIGHT + len(self.parts) * _PART_HEIGHT + (_BAR_HEIGHT if self.fan else 0)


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


def draw(run: RunReader, route: Route, undoing: dict[str, str], *, whole: bool) -> Drawing:
    """``undoing`` has the state of each step that compensation has reached."""
    steps = run.definition.steps
    order = [*run.definition.layout.order, len(steps)]
    start = max(min(order.index(run.step) - MOST_STEPS // 2, len(steps) - MOST_STEPS), 0)
    shown = range(len(steps)) if whole else range(start, min(start + MOST_STEPS, len(steps)))
    boxes = {
        index: _box(run, route, index, undoing.get(steps[index].name))
        for index in order[shown.start : shown.stop]
    }
    if shown.stop == len(steps):
        reached = run.status is WorkflowStatus.COMPLETED
        boxes[len(steps)] = Box("end", "completed" if reached else "pending", is_end=True)
    top = 2
    for box in boxes.values():
        box.top, top = top, top + box.height + _GAP
    middle = _BOX_WIDTH // 2
    arrows = [
        Arrow(f"M{middle} {boxes[index].top + boxes[index].height}v{_GAP - 2}", (index, below) in route.moves)
        for index, below in pairwise(boxes)
        if steps[index].falls_through and run.definition.step_after(index, None) == below
    ]
    jumps = _jumps(run, route, boxes)
    width = _BOX_WIDTH + 4 + _LANE * min(len(jumps), _MOST_LANES) + (14 if jumps else 0)
    return Drawing(list(boxes.values()), arrows + jumps, width, top - _GAP + 2, shown)


def _jumps(run: RunReader, route: Route, boxes: dict[int, Box]) -> list[Arrow]:
    """Those that the steps declare, and those that a handler chose with ``_next_step``."""
    definition = run.definition
    below = dict(pairwise([*definition.layout.order, len(definition.steps)]))
    labels = {move: "jump" for move in route.moves if move[1] != definition.step_after(move[0], None)}
    for source, step in enumerate(definition.steps):
        if step.falls_through and (following := definition.step_after(source, None)) != below[source]:
            labels[source, following] = "next"  # past its own detours, or out of one
        labels |= {
            (source, target): why
            for target, why in definition.layout.jumps(source).items()
            if target is not None
        }
    drawn = [move for move in sorted(labels) if move[0] in boxes and move[1] in boxes]
    arrows = []
    for number, (source, target) in enumerate(sorted(drawn, key=lambda move: abs(move[0] - move[1]))):
        lane = _BOX_WIDTH + _LANE * (number % _MOST_LANES + 1)
        start, end = boxes[source].top + 34, boxes[target].top + 13
        turn = 8 if end > start else -8
        path = (
            f"M{_BOX_WIDTH} {start}H{lane - 8}q8 0 8 {turn}V{end - turn}q0 {turn} -8 {turn}H{_BOX_WIDTH + 2}"
        )
        label_at = (lane + 4, (start + end) // 2)
        arrows.append(Arrow(path, (source, target) in route.moves, labels[source, target], label_at))
    return arrows


def _box(run: RunReader, route: Route, index: int, undoing: str | None) -> Box:
    step = run.definition.steps[index]
    box = Box(
        step.name,
        undoing or _state(run, route, index),
        _about(run.definition, step),
        parts=_parts(run, index),
    )
    if index == run.step and run.branches:
        box.fan = run.branches
        box.figure = f"{box.fan.succeeded:,} of {box.fan.total:,}"
    elif index == run.step and route.entered_at:
        box.figure = span((run.finished_at or run.now) - route.entered_at)
    elif route.passes[index] > 1:
        box.figure = f"{route.passes[index]:,}{'' if route.is_whole else '+'} passes"
    elif index in route.took:
        box.figure = span(route.took[index])
    return box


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


def _parts(run: RunReader, index: int) -> list[tuple[str, str]]:
    step = run.definition.steps[index]
    legs = run.definition.legs.get(step.name, {})
    branches = enumerate(step.branches) if isinstance(step, Parallel) else ()
    names = [
        _short(one) if isinstance(one, str) else f"leg · {legs[place].plan.name}" for place, one in branches
    ]
    outcomes = [""] * len(names)
    if names and run.branches and index == run.step:
        outcomes = run.branch_outcomes(_MOST_PARTS)
    # The run may have left the step since it was read, and its branch rows are then gone.
    parts = list(zip_longest(names, outcomes[: len(names)], fillvalue=""))
    if child := run.definition.children.get(step.name) or (None if names else legs.get(0)):
        parts = [(f"{inner.name} · {_about(child, inner)}", "") for inner in child.steps]
    if len(parts) > _MOST_PARTS:
        return [*parts[: _MOST_PARTS - 1], (f"and {len(parts) - _MOST_PARTS + 1:,} more", "")]
    return parts
