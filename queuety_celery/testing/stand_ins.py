"""A registry that a test can alter without touching the application's."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from celery import Task

from ..errors import DefinitionError
from ..handlers.registry import Handler, HandlerRef, Registry
from ..limit import Limit
from ..steps.canvas import TASK_PREFIX


def _unreplaced(*arguments: Any) -> None:
    raise DefinitionError("This handler is not registered, and the test has not replaced it.")


class StandIns(Registry):
    def __init__(self, real: Registry) -> None:
        super().__init__()
        self._real = real
        self.middleware = real.middleware
        self._changed: dict[str, Handler] = {}
        self._unlimited: str | None = None
        self.unused: set[str] = set()

    def get(self, name: str) -> Handler | None:
        found = self._changed.get(name) or self._real.get(name)
        return replace(found, limits=()) if found and name == self._unlimited else found

    @contextmanager
    def without_limits(self, name: str) -> Iterator[None]:
        self._unlimited = name
        try:
            yield
        finally:
            self._unlimited = None

    @property
    def limits(self) -> Mapping[str, Limit]:
        return self._real.limits

    def name_of(self, handler: HandlerRef) -> str:
        """A Celery task stands for itself in canvases."""
        return f"{TASK_PREFIX}{handler.name}" if isinstance(handler, Task) else self._real.name_of(handler)

    def replace(self, handler: HandlerRef, stand_in: Callable[..., Any]) -> None:
        def replaced(before: Handler) -> Handler:
            real = self._real.get(before.name)
            running = getattr(real.target, "running", None) if real and isinstance(handler, Task) else None
            return replace(before, target=running(stand_in) if running else stand_in)

        self.change(handler, replaced)

    def change(self, handler: HandlerRef, alter: Callable[[Handler], Handler]) -> None:
        name = self.name_of(handler)
        self.unused.add(name)
        self._changed[name] = alter(self.get(name) or Handler(name, _unreplaced))

    def fail(self, handler: HandlerRef, error: Exception, times: int | None) -> None:
        calls = itertools.count(1)

        def failing(before: Handler) -> Handler:
            def raise_error(*arguments: Any) -> None:
                if next(calls) == times:
                    self._changed[before.name] = before
                raise error

            return before if times == 0 else replace(before, target=raise_error)

        self.change(handler, failing)
