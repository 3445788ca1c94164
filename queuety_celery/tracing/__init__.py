"""OpenTelemetry and Sentry, each as headers at the dispatch and a middleware around the handler.

Neither is imported here: an app that has set one up has imported it already. Neither may fail a call.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from .. import log_context
from ..errors import describe
from ..handlers.middleware import Middleware

log = log_context.get_logger(__name__)

Conceal = Callable[[BaseException], BaseException]
"""Gives the error as it may be shown outside the database."""

REPORTED = "_queuety_reported"
"""Marks an error or a log record that must not reach an error tracker a second time."""
HEADERS_TO_SPARE = ("baggage", "tracestate", "sentry-trace", "traceparent")
"""In this order, they give way when a run's headers are too large."""
_TOOLS = {"sentry_sdk": "sentry", "opentelemetry.trace": "otel"}
_loaded: dict[str, Any] = {}
_have_failed: set[str] = set()


@contextmanager
def _harmless(tool: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if tool not in _have_failed:
            _have_failed.add(tool)
            message = "Workflows go on without %s, which failed. Check that its version is supported. %s"
            log.warning(message, tool, describe(error))


def in_use() -> list[Any]:
    found = []
    for theirs, ours in _TOOLS.items():
        if theirs in sys.modules:
            with _harmless(theirs):
                tool = _loaded.get(ours) or _loaded.setdefault(ours, import_module(f"{__name__}.{ours}"))
                if tool.is_set_up():
                    found.append(tool)
    return found


def headers(workflow_name: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for tool in in_use():
        with _harmless(tool.__name__):
            found |= tool.headers(workflow_name)
    return found


def middleware(conceal: Conceal) -> list[Middleware]:
    return [partial(tool.middleware, conceal) for tool in in_use()]


def report(error: BaseException | str, tags: Mapping[str, Any], run_headers: Mapping[str, Any]) -> None:
    """What has failed a run, a compensation or a hook. Text stands for an error that nobody raised."""
    for tool in in_use():
        with _harmless(tool.__name__):
            tool.report(error, tags, run_headers)
