"""Finding the newest definition of a workflow: this process's own, or one that a worker has published."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from sqlalchemy import Connection

from ..definition import Definition
from ..store.queries import catalog
from ..store.queries.catalog import CodeBase, Entry
from ..values.clock import Clock, micros
from ..values.state import Entries


class Own(NamedTuple):
    definition: Definition
    registered_at: float
    """By ``time.monotonic``."""


class Template(NamedTuple):
    definition: Definition
    queue: str


class Published(NamedTuple):
    version: tuple[int, ...]
    workflows: Mapping[str, Entry]
    handlers: Mapping[str, Entry]
    parsed: dict[str, Definition]


class Templates:
    def __init__(self) -> None:
        self.own: Mapping[str, Own] = {}
        self.validators: Mapping[str, Callable[[Entries], Entries]] = {}
        """By a definition's hash, or else by its name: what its ``state=`` class makes of a payload."""
        self._published = Published((), {}, {}, {})

    def published(self, db: Connection) -> Published:
        if (version := catalog.version(db)) != self._published.version:
            self._published = Published(version, catalog.workflows(db), catalog.handlers(db), {})
        return self._published

    def newest(self, name: str, published: Published, ours: CodeBase, clock: Clock) -> Template | None:
        """In a rolling deploy, a worker of ours that has started since this process has the newer code."""
        own, entry = self.own.get(name), published.workflows.get(name)
        if own:
            since = clock.now() - micros(time.monotonic() - own.registered_at)
            if not entry or entry.code_base != ours.key or entry.published_at <= since:
                return Template(own.definition, ours.default_queue)
        if entry is None:
            return None
        if name not in published.parsed:
            published.parsed[name] = Definition.from_text(entry.content["definition"])
        return Template(published.parsed[name], entry.queues[0])
