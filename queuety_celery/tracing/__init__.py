"""OpenTelemetry and Sentry, each as headers at the dispatch and a middleware around the handler.

Neither is imported here: an app that has set one up has imported it already.
"""

import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from ..handlers.middleware import Middleware

REPORTED = "_queuety_reported"
"""Marks an error or a log record that must not reach an error tracker a second time."""
_TOOLS = {"sentry_sdk": "sentry", "opentelemetry.trace": "otel"}
_loaded: dict[str, Any] = {}


def _set_up() -> list[Any]:
    found = []
    for theirs, ours in _TOOLS.items():
        if theirs in sys.modules:
            tool = _loaded.get(ours) or _loaded.setdefault(ours, import_module(f"{__name__}.{ours}"))
            if tool.is_set_up():
                found.append(tool)
    return found


def headers(workflow_name: str) -> dict[str, str]:
    return {name: value for tool in _set_up() for name, value in tool.headers(workflow_name).items()}


def middleware() -> list[Middleware]:
    return [tool.middleware for tool in _set_up()]


def report(error: BaseException | str, tags: Mapping[str, Any], run_headers: Mapping[str, Any]) -> None:
    """What has failed a run, a compensation or a hook. Text stands for an error that nobody raised."""
    for tool in _set_up():
        tool.report(error, tags, run_headers)
