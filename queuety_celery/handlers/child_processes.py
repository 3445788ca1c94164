"""Ending the processes that a handler waits for, so that none of them outlives its attempt."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import FrameType

_PROCESS_CLASSES = {
    "subprocess": "Popen",
    "asyncio.subprocess": "Process",
    "multiprocessing.process": "BaseProcess",
}


def kill_tree(pid: int) -> None:
    """A shell that is killed alone leaves its pipeline running."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        if root.ppid() != os.getpid():  # it has ended, and the number is another's now
            return
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()


def kill_those_in(frames: Iterable[FrameType]) -> None:
    """Those that a variable of these frames stands for."""
    modules = {name: sys.modules[name] for name in _PROCESS_CLASSES if name in sys.modules}
    classes = tuple(getattr(module, _PROCESS_CLASSES[name]) for name, module in modules.items())
    values = [value for frame in frames for value in list(frame.f_locals.values())]
    for value in values:
        # Not isinstance, which would wake a lazy proxy.
        if issubclass(type(value), classes):
            with suppress(AttributeError, ValueError):  # it has not started, or is closed
                if value.pid:
                    kill_tree(value.pid)
