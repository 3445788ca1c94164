"""A definition as a Mermaid flowchart."""

import re
from collections.abc import Iterator, Mapping

from ..definition import Definition
from ..steps.base import Step
from ..steps.signals import WaitForSignal

_STYLES = {
    "completed": "fill:#d3f2dc,stroke:#1a7f37",
    "running": "fill:#d6e8ff,stroke:#0969da",
    "waiting": "fill:#fff3c4,stroke:#9a6700",
    "failed": "fill:#ffd8d3,stroke:#cf222e",
    "undone": "fill:#e4e7eb,stroke:#57606a",
}
_BOX, _ROUND, _STACK, _CHOICE = ("[", "]"), ("([", "])"), ("[[", "]]"), ("{{", "}}")
_SHAPES = {
    "then": _BOX,
    "repeat": _CHOICE,
    "choose": _CHOICE,
    **dict.fromkeys(["parallel", "for_each", "run_workflow", "start_workflows"], _STACK),
}
# Mermaid reads Markdown and HTML in a label, and "direction TB" as a statement even between quotes.
_SPECIAL = re.compile(r"[^\w -]|(?<![^\W_])[_-]|[_-](?![^\W_])|(?<=direction) ")


def mermaid(definition: Definition, marks: Mapping[int, str] | None = None) -> str:
    """``marks`` colours steps by index: completed, running, waiting, failed or undone."""
    marks = marks or {}
    lines = [f"start(({_title(definition)})) --> s0", *_steps(definition, "s")]
    lines += [f"class s{index} {mark}" for index, mark in sorted(marks.items())]
    lines += [f"classDef {mark} {_STYLES[mark]},color:#1f2328" for mark in _STYLES if mark in marks.values()]
    return "\n    ".join(["flowchart TD", *lines])


def _steps(definition: Definition, prefix: str) -> Iterator[str]:
    """Nodes are named by position, so users' text only ever appears in labels."""
    end = len(definition.steps)
    for index, step in enumerate(definition.steps):
        opening, closing = _SHAPES.get(step.kind, _ROUND)
        yield f"{prefix}{index}{opening}{_label(step.name, _caption(step))}{closing}"
    yield f'{prefix}{end}(("end"))'
    for index, step in enumerate(definition.steps):
        node = f"{prefix}{index}"
        if step.falls_through:
            yield f"{node} --> {prefix}{definition.step_after(index, None)}"
        for target, why in definition.layout.jumps(index).items():
            place = f'{prefix}x(("cancel"))' if target is None else f"{prefix}{target}"
            yield f"{node} -.->|{_label(why)}| {place}"
        if step.compensation:
            yield f'{node} -.-|"undo"| {node}u[/{_label(_short(step.compensation))}/]'
        if child := definition.children.get(step.name):
            yield from _nested(child, node, f"{node}c", "starts")
        for number, leg in definition.legs.get(step.name, {}).items():
            yield from _nested(leg, node, f"{node}l{number}s", "leg")


def _nested(definition: Definition, node: str, prefix: str, why: str) -> Iterator[str]:
    yield f"subgraph {prefix} [{_title(definition)}]"
    yield from (f"    {line}" for line in _steps(definition, prefix))
    yield "end"
    yield f'{node} -.->|"{why}"| {prefix}0'


def _title(definition: Definition) -> str:
    return _label(definition.plan.name, *(f"limit {limit.name}" for limit in definition.limits))


def _caption(step: Step) -> str:
    names = step.signals if isinstance(step, WaitForSignal) else [_short(name) for name in step.handlers()]
    words = list(dict.fromkeys([*([] if step.kind == "then" else [step.kind]), *names]))
    return "" if words == [step.name] else " ".join(words)


def _short(handler: str) -> str:
    return handler.rpartition(".")[2] or handler


def _label(*lines: str) -> str:
    escaped = (_SPECIAL.sub(lambda found: f"#{ord(found[0])};", line) for line in lines if line)
    return '"' + "<br>".join(escaped) + '"'
