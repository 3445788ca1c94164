"""A canvas as a definition and a payload. The definition has only its shape, so canvases share them.

A task is a step. So is a group, whose members are plain branches, or legs if they have more than one task's
work to do. A link or an errback is a canvas of its own, which is kept in the payload until its turn.
"""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from celery import Celery

from ...definition import Definition
from ...errors import DefinitionError
from ...handlers.job_options import NO_PRIORITY
from ...model import CANCEL
from ...steps.canvas import CALLS, IS_SAGA, RESULT, TASK_PREFIX
from ...values import checks
from ..host_tasks.routes import Routes
from .calls import Calls
from .flattening import Body, Given, GroupNode, Node, TaskNode, flatten
from .values import Values

LINK, LINK_ERROR, OUTPUT = "canvas:link", "canvas:link_error", "canvas:output"
MOST_LEVELS = 20
_LONGEST_NAME = checks.MAX_NAME_LENGTH - 20
_TIMERS = frozenset(["countdown", "eta", "expires"])


class Compiled(NamedTuple):
    document: dict[str, Any]
    payload: dict[str, Any]


def definition_of(document: Mapping[str, Any]) -> Definition:
    return _parse(json.dumps(document, sort_keys=True, separators=(",", ":")))


_parse = lru_cache(maxsize=256)(Definition.from_text)


class Compiler:
    """For one canvas."""

    def __init__(self, app: Celery, routes: Routes, values: Values, level: int = 0) -> None:
        self._app, self._routes, self._values = app, routes, values
        self._calls = Calls(app, routes, values)
        self._level = level
        self._timers = 0
        self.has_compensations = False

    def compile(self, signature: Any, given: Given, name: str | None = None) -> Compiled:
        self._require_room()
        if not (nodes := flatten(self._app, signature, given)):
            raise DefinitionError("The canvas is an empty chain. Give it at least one task.")
        if signature.get("subtask_type") == "group" and isinstance(group := nodes[0], GroupNode):
            # Celery gives such a group the result of its only member, and not a list of that.
            is_one_group = len(group.members) == 1 and isinstance(group.members[0][-1], GroupNode)
            nodes = group.members[0] if is_one_group else nodes
        document, payload = self._sequence(nodes, name or _first_name(nodes))
        # The jobs between the tasks go where the first task does, since a worker is known to be there.
        document.update({"queue": queue} if (queue := self._calls.first_queue) else {}, priority=NO_PRIORITY)
        return Compiled(document, payload)

    def compile_root(self, signature: Any, given: Given, name: str | None) -> Compiled:
        compiled = document, payload = self.compile(signature, given, name)
        if self.has_compensations:
            document["compensate_on_failure"] = payload[IS_SAGA] = True
            end_early_at(document, CANCEL)  # a saga is done whole or not at all
        return compiled

    def _require_room(self) -> None:
        if self._level > MOST_LEVELS:
            raise DefinitionError(
                f"A canvas can nest groups and links at most {MOST_LEVELS} deep. Flatten one of the levels."
            )

    def _sequence(self, nodes: Sequence[Node], name: str) -> Compiled:
        steps, calls, payload, seen = [], {}, {}, Counter[str]()
        for node in nodes:
            stem = node.name[:_LONGEST_NAME] if isinstance(node, TaskNode) else "group"
            seen[stem] += 1
            step_name = stem if seen[stem] == 1 else f"{stem}#{seen[stem]}"
            if isinstance(node, TaskNode):
                step, call = self._task(node)
            else:
                step, payload[step_name] = self._group(node)
                call = self._body_errbacks(node.body)
            steps.append({**step, "name": step_name})
            if call:
                calls[step_name] = call
            if isinstance(node, TaskNode) and node.given.links:
                steps.append({"kind": "then", "name": f"{step_name}#link", "handler": LINK})
                calls[steps[-1]["name"]] = {
                    "of": step_name,
                    "link": self._callbacks("link", node.given.links),
                }
        document = {"name": name, "steps": steps, "returns": RESULT}
        if any("link_error" in call for call in calls.values()):
            document["link_error"] = LINK_ERROR
        return Compiled(document, {CALLS: calls, **payload} if calls else payload)

    def _call(self, node: TaskNode) -> dict[str, Any]:
        self._timers += not _TIMERS.isdisjoint(node.given.options)
        return self._calls.of(node)

    def _task(self, node: TaskNode) -> tuple[dict[str, Any], dict[str, Any]]:
        step: dict[str, Any] = {"kind": "task", "handler": TASK_PREFIX + node.name}
        call = self._call(node)
        if node.given.links:
            step["has_links"] = call["has_links"] = True
        if node.given.errbacks:
            call.update(task=node.name, link_error=self._callbacks("link_error", node.given.errbacks))
        if (signature := node.given.options.get("compensate")) is not None:
            undo = self._compensation(node.name, signature)
            step["compensation"], call["compensate"] = TASK_PREFIX + undo.name, self._calls.of(undo)
        return step, call

    def _compensation(self, name: str, signature: Any) -> TaskNode:
        self.has_compensations = True
        nodes = flatten(self._app, signature, Given(is_first=False))
        undo = nodes[0] if len(nodes) == 1 and isinstance(nodes[0], TaskNode) else None
        if undo is None or undo.given.links or undo.given.errbacks or "compensate" in undo.given.options:
            raise DefinitionError(
                f"compensate= of the task {name} must be one task's signature, with no link, link_error or "
                "compensate of its own."
            )
        task: Any = self._app.tasks.get(undo.name)
        try:
            if task is not None and task.typing:
                task.__header__(
                    *([] if undo.given.is_immutable else [None]), *undo.given.args, **undo.given.kwargs
                )
        except TypeError as error:
            raise DefinitionError(
                f"The compensation {undo.name} cannot be called: {error}. It gets the result of {name} as "
                "its first argument, unless it is made with .si()."
            ) from None
        return undo

    def _group(self, group: GroupNode) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        self._level += 1
        self._require_room()
        shapes: dict[str, tuple[int, Any]] = {}
        places, items, timers = [], [], self._timers
        for nodes in group.members:
            shape: Any
            if len(nodes) == 1 and isinstance(node := nodes[0], TaskNode) and _is_bare(node):
                shape, item = TASK_PREFIX + node.name, self._call(node)
            else:
                shape, item = self._sequence(nodes, _first_name(nodes))
            places.append(shapes.setdefault(repr(shape), (len(shapes), shape))[0])
            items.append(item)
        self._level -= 1
        step = {"kind": "group", "shapes": [shape for _, shape in shapes.values()]}
        step.update({"places": places} if len(shapes) > 1 else {})
        return {**step, "has_timers": True} if self._timers > timers else step, items

    def _body_errbacks(self, body: Body | None) -> dict[str, Any]:
        if body is None or not body.errbacks:
            return {}
        return {
            "task": body.name,
            "is_header": True,
            "link_error": self._callbacks("link_error", body.errbacks),
        }

    def _callbacks(self, option: str, signatures: Sequence[Any]) -> list[Compiled]:
        compiled = []
        for signature in signatures:
            inner = Compiler(self._app, self._routes, self._values, self._level + 1)
            compiled.append(inner.compile(signature, Given(is_first=False)))
            if inner.has_compensations:
                raise DefinitionError(
                    f"A signature in {option}= has compensate=, but it runs apart from the canvas and would "
                    "not be undone with it. Make it a part of the chain."
                )
        return compiled


def end_early_at(document: dict[str, Any], target: str) -> None:
    """Say where the run goes after a task has raised ``Ignore``."""
    for step in document["steps"]:
        if step["kind"] != "then":
            step["on_ignore"] = target


def _is_bare(node: TaskNode) -> bool:
    return not (node.given.links or node.given.errbacks or "compensate" in node.given.options)


def _first_name(nodes: Sequence[Node]) -> str:
    for node in nodes:
        if isinstance(node, TaskNode):
            return str(node.given.options.get("route_name", node.name))[:_LONGEST_NAME]
        if node.members:
            return _first_name(node.members[0])
    return "group"
