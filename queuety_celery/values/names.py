"""The name by which every process knows a function or a class."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import DefinitionError

MAIN_MODULES = ("__main__", "__mp_main__")


def qualified_name(target: Callable[..., Any]) -> str:
    if not hasattr(target, "__qualname__"):
        raise DefinitionError(f"{target!r} has no name of its own. Register it with name=...")
    module = target.__module__
    main = sys.modules.get("__main__")
    # A script that dispatches is "__main__" to itself, but the worker imports it by its file name.
    if module in MAIN_MODULES and (file := getattr(main, "__file__", None)):
        module = getattr(getattr(main, "__spec__", None), "name", None) or Path(file).stem
    return f"{module}.{target.__qualname__}"
