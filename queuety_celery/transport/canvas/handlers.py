"""The handlers that a canvas's definition names. They need no registering, so they are made on first use."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ...handlers.registry import Handler, Registry
from ...steps.canvas import CALLS, RESULT, TASK_PREFIX, is_ignored
from ...values import codec
from ..host_tasks.outputs import StepOutput
from . import callbacks
from .canvases import Canvases
from .compiling import LINK, LINK_ERROR, OUTPUT
from .tasks import CanvasTask


class CanvasHandlers:
    def __init__(self, canvases: Canvases, registry: Registry) -> None:
        self._canvases = canvases
        self._registry = registry
        targets = {LINK: callbacks.start_links, LINK_ERROR: callbacks.call_errbacks, OUTPUT: _output}
        self._made = {name: Handler(name, partial(target, canvases)) for name, target in targets.items()}

    def find(self, name: str) -> Handler | None:
        if name in self._made or not name.startswith(TASK_PREFIX):
            return self._made.get(name)
        target = CanvasTask(self._canvases, name.removeprefix(TASK_PREFIX))
        handler = target.as_handler()
        self._registry.declare(handler.limits)
        if target.task is not None:  # or it may yet be imported
            self._made[name] = handler
        return handler


def _output(canvases: Canvases, state: Mapping[str, Any]) -> Any:
    """Ends the replacement of a ``task_step``, with what that handler would have returned."""
    output = StepOutput(**state[CALLS][OUTPUT])
    if is_ignored(codec.encode_trusted(state[RESULT])):
        return output.of_ignored()
    return output.of(canvases.values.load(state[RESULT], strict=False))
