"""A signature of any shape as a sequence of tasks and groups, by Celery's rules for what each gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import celery
from celery import Celery
from celery.canvas import Signature
from celery.utils.functional import maybe_list

from ...errors import DefinitionError
from ...values import checks

_WITHOUT_TYPE = {"celery.map": "xmap", "celery.starmap": "xstarmap", "celery.chunks": "chunks"}
_TIMERS = ("countdown", "eta")
_NOT_PASSED_DOWN = ("link", "link_error", "task_id", "stamped_headers")


class Body(NamedTuple):
    """What follows a group, and so makes it a chord's header."""

    name: str | None
    """None for a group."""
    errbacks: Sequence[Any]
    """They are told of a failure in the header."""


@dataclass(frozen=True)
class Given:
    """What a signature gets from its caller, and from the signatures around it."""

    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    is_first: bool = True
    """No result comes before it."""
    is_immutable: bool = False
    links: Sequence[Any] = ()
    errbacks: Sequence[Any] = ()
    body: Body | None = None
    is_in_chain: bool = False


@dataclass(frozen=True)
class TaskNode:
    name: str
    given: Given
    """With the signature's own arguments, options, links and errbacks."""


@dataclass(frozen=True)
class GroupNode:
    members: list[list["Node"]]
    body: Body | None


Node = TaskNode | GroupNode


def as_signature(app: Celery, value: Any, what: str = "A part of a canvas") -> Any:
    """Celery turns a signature into a plain dict when it copies the options that hold it."""
    if isinstance(value, Signature):
        return value
    if not isinstance(value, dict) or "task" not in value:
        raise checks.wrong(what, "a signature, such as add.s(1, 2), or a chain, group or chord", value)
    return celery.signature(value, app=app)


def _kind(signature: Any) -> str | None:
    """None for a plain task."""
    return signature.get("subtask_type") or _WITHOUT_TYPE.get(signature["task"])


def flatten(app: Celery, value: Any, outer: Given) -> list[Node]:
    signature = as_signature(app, value)
    kind, given = _kind(signature), _with_own(signature, outer)
    if kind in (None, "xmap", "xstarmap"):
        return [_task(signature, given)]
    if "compensate" in given.options:
        raise DefinitionError(
            f"compensate= is set on a {kind}. Set it on the signature of the task that it undoes."
        )
    stamps = signature.options.get("stamped_headers") or ()  # its tasks have been stamped too
    passed = {name: one for name, one in given.options.items() if name not in (*_NOT_PASSED_DOWN, *stamps)}
    given = replace(given, options=passed)
    if kind == "chain":
        return _chain(app, signature, given)
    if kind == "chord":
        return _chord(app, signature, given)
    if kind in ("group", "chunks"):
        whole = celery.chunks(**signature["kwargs"], app=app).group() if kind == "chunks" else signature
        return [_group(app, whole.tasks, given)]
    raise DefinitionError(f"A durable canvas cannot run a signature of the type {kind!r}.")


def _joined(own: Any, inherited: Sequence[Any]) -> list[Any]:
    found = list(maybe_list(own) or ())
    return [*found, *(one for one in inherited if one not in found)]


def _with_own(signature: Any, outer: Given) -> Given:
    options, is_immutable = signature["options"], outer.is_immutable or signature.get("immutable")
    is_closed = bool(signature.get("immutable"))
    return Given(
        args=[*(() if is_closed else outer.args), *signature["args"]],
        kwargs={} if is_closed else outer.kwargs,
        options={name: one for name, one in {**options, **outer.options}.items() if one is not None},
        is_first=outer.is_first,
        is_immutable=bool(is_immutable),
        links=_joined(options.get("link"), outer.links),
        errbacks=_joined(options.get("link_error"), outer.errbacks),
        body=outer.body,
        is_in_chain=outer.is_in_chain,
    )


def _task(signature: Any, given: Given) -> TaskNode:
    kwargs = signature["kwargs"]
    if _kind(signature):  # map and starmap, which go where their task would
        name = kwargs["task"]["task"]
        kwargs = {"task": {"task": name}, "it": list(iter(kwargs["it"]))}
        given = replace(given, options={"route_name": name, **given.options})
    return TaskNode(signature["task"], replace(given, kwargs={**kwargs, **given.kwargs}) if kwargs else given)


def _is_empty(signature: Any) -> bool:
    """A group of a generator never counts as empty, so the task after it gets an empty list."""
    kind, tasks = _kind(signature), signature["kwargs"].get("tasks")
    return not tasks if kind == "chain" else kind == "group" and type(tasks) in (list, tuple) and not tasks


def _chain(app: Celery, chain: Any, given: Given) -> list[Node]:
    every = [as_signature(app, one) for one in iter(chain["kwargs"]["tasks"])]
    steps, nodes = [one for one in every if not _is_empty(one)] or every[-1:], list[Node]()
    inherits_priority = app.conf.task_inherit_parent_priority
    for place, step in enumerate(steps, 1):
        own = given if place == 1 else Given(is_first=False, errbacks=given.errbacks)
        is_last = place == len(steps)
        body = given.body
        if not is_last:
            is_task = _kind(step) is None
            body = None if is_task else _body(app, _unrolled(app, steps[place]), given.errbacks, True)
        own = replace(own, links=given.links if is_last else (), body=body, is_in_chain=True)
        if inherits_priority and nodes and (priority := _priority_of(app, nodes[-1])) is not None:
            own = replace(own, options={"priority": priority})
        nodes += flatten(app, _unrolled(app, step), own)
    return nodes


def _priority_of(app: Celery, before: Node) -> Any:
    if not isinstance(before, TaskNode):
        return None
    return before.given.options.get("priority", getattr(app.tasks.get(before.name), "priority", None))


def _unrolled(app: Celery, step: Any) -> Any:
    """In a chain, a group of one is that one."""
    if _kind(step) != "group" or len(members := list(iter(step.tasks))) != 1:
        return step
    as_chain: Any = {**step, "subtask_type": "chain", "kwargs": {"tasks": members}}
    return Signature(as_chain, app=app)


def _body(app: Celery, value: Any, inherited: Sequence[Any], is_in_chain: bool) -> Body:
    signature = as_signature(app, value)
    kind, own = _kind(signature), _joined(signature["options"].get("link_error"), inherited)
    if kind == "chord" and signature.body is not None:
        return _body(app, signature.body, own, is_in_chain)
    if kind == "group":
        return Body(
            None, [one for task in iter(signature.tasks) for one in _body(app, task, own, False).errbacks]
        )
    # Only inside another chain does Celery take a body apart, and find the errbacks of its first task.
    first = next(iter(signature.tasks), None) if kind == "chain" and is_in_chain else None
    if first is None or _kind(first) == "group":
        return Body(signature["task"], own)
    return _body(app, first, own, is_in_chain)


def _group(app: Celery, tasks: Any, given: Given) -> GroupNode:
    body, chord_errbacks = given.body, given.errbacks
    given = replace(given, body=None, is_in_chain=False)
    if body:
        # A header's errors go to the body's errbacks.
        has_own = given.errbacks and app.conf.get("task_allow_error_cb_on_chord_header")
        own = (
            [as_signature(app, one).clone().set(immutable=True) for one in given.errbacks] if has_own else []
        )
        given = replace(given, errbacks=own)
    members: list[list[Node]] = []
    for task in iter(tasks):
        signature = as_signature(app, task)
        kind = _kind(signature)
        inherited = (
            replace(given, errbacks=_joined(given.errbacks, chord_errbacks)) if kind == "chord" else given
        )
        nodes = flatten(app, signature, inherited)
        if kind == "group" and isinstance(nodes[0], GroupNode):
            members += nodes[0].members
        elif nodes:
            members.append(nodes)
    return GroupNode(members, body)


def _chord(app: Celery, chord: Any, given: Given) -> list[Node]:
    kwargs = {**chord.kwargs.get("kwargs", {}), **given.kwargs}
    body = kwargs.pop("body", None) or chord.body
    if body is None:
        raise DefinitionError(
            "The chord has no body. Write chord(header, body), and not chord(header)(body)."
        )
    if given.links and _kind(body) == "group" and (members := list(iter(body["kwargs"]["tasks"]))):
        # As group.link does, which gives the link to the first member, with no argument.
        body = celery.group([as_signature(app, members[0]).clone(), *members[1:]], app=app, **body["options"])
        for link in given.links:
            body.link(as_signature(app, link))
        given = replace(given, links=())
    header = getattr(chord.tasks, "tasks", chord.tasks)
    of_header = replace(
        given, kwargs=kwargs, links=(), body=_body(app, body, given.errbacks, given.is_in_chain)
    )
    options = {name: one for name, one in given.options.items() if name not in _TIMERS}
    of_body = Given((), {}, options, False, False, given.links, given.errbacks, given.body)
    return [_group(app, header, of_header), *flatten(app, body, of_body)]
