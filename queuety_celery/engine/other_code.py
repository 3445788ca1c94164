"""Routing the steps whose handlers belong to another code base."""

from collections.abc import Iterable, Mapping
from typing import Any

from ..definition import Definition
from ..store.queries import catalog
from ..store.queries.catalog import CodeBase, Entry
from ..store.tables.job import Job
from . import launch
from .transaction import Change
from .view import Context


def routes(names: Iterable[str], published: Mapping[str, Entry], ours: CodeBase) -> dict[str, dict[str, Any]]:
    found = {name: published[name] for name in names if name in published}
    return {
        name: one.content if one.code_base == ours.key else {**one.content, "consumed_on": one.queues}
        for name, one in found.items()
    }


def routes_for(
    definition: Definition, context: Context, published: Mapping[str, Entry]
) -> dict[str, dict[str, Any]]:
    """Those of this process's handlers, and the published routes of the rest."""
    others = [name for name in definition.handlers if context.registry.get(name) is None]
    return {**launch.routes_for(definition, context.registry), **routes(others, published, context.code_base)}


def reroute(change: Change, job: Job) -> bool:
    """After a worker has lacked the job's handler. True if the job now goes to a code base that has it."""
    run = change.run
    found = routes([str(job.handler)], catalog.handlers(change.db), change.context.code_base)
    if not any("consumed_on" in route for route in found.values()):
        return False
    run.routes = {**run.routes, **found}
    return change.lane(job.handler, job.options)[0] != (job.queue or change.context.code_base.default_queue)
