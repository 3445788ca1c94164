"""The handlers that this process may run, by name."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from ..errors import DefinitionError
from ..limit import Limit, several
from ..model import Priority
from ..values import checks
from ..values.names import MAIN_MODULES, qualified_name
from . import backoff as backoffs
from . import middleware
from .job_options import JobOptions, NewJob
from .middleware import Middleware

HandlerRef = Callable[..., Any] | str
# A class is a handler by its methods, which only Queuety.check can judge.
StateHandler = Callable[[Any], Any] | type | str
DataHandler = Callable[[Any, Any], Any] | type | str
ItemHandler = Callable[[Any, Any, int], Any] | type | str


@dataclass(frozen=True)
class Handler:
    name: str
    target: Callable[..., Any]
    max_attempts: int | None = None
    backoff: backoffs.Backoff = "exponential"
    timeout: float | None = None
    queue: str | None = None
    priority: str | None = None
    cost_units: int = 1
    transactional: bool = False
    no_retry_on: tuple[type[BaseException], ...] = ()
    limits: tuple[Limit, ...] = ()

    # These are for Celery tasks.
    choose_options: Callable[[NewJob], JobOptions] | None = None
    retries_itself: bool = False
    """It says when it has had enough attempts, so ``max_attempts`` bounds only its lost workers."""
    takes_item: bool = True

    @classmethod
    def declare(cls, target: Callable[..., Any], name: str | None = None, **options: Any) -> "Handler":
        if not callable(target):
            raise checks.wrong("A handler", "a function or a class (give a name as name=...)", target)
        if unknown := sorted(options.keys() - _CHECKS.keys()):
            raise DefinitionError(f"{unknown[0]} is no handler option. They are name, {', '.join(_CHECKS)}.")
        checked = {key: _CHECKS[key](value) for key, value in options.items() if value is not None}
        return cls(qualified_name(target) if name is None else checks.name("name", name), target, **checked)

    def is_out_of_attempts(self, attempt: int, lost: int, default: int) -> bool:
        """Whether this attempt is one too many. ``lost`` of those before it lost their workers."""
        if self.retries_itself:
            return lost >= max(self.max_attempts or 0, default)
        return attempt > (self.max_attempts or default)

    @property
    def is_streaming_class(self) -> bool:
        return inspect.isclass(self.target) and hasattr(self.target, "stream")


def _exception_classes(given: Any) -> tuple[type[BaseException], ...]:
    classes = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not all(isinstance(one, type) and issubclass(one, BaseException) for one in classes):
        raise checks.wrong("no_retry_on", "an exception class, or a tuple of them", given)
    return classes


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "max_attempts": lambda value: checks.count("max_attempts", value),
    "backoff": backoffs.parse,
    "timeout": lambda value: checks.seconds("timeout", value, positive=True),
    "queue": lambda value: checks.name("queue", value),
    "priority": lambda value: checks.choice("priority", value, Priority).value,
    "cost_units": lambda value: checks.count("cost_units", value, minimum=0),
    "transactional": bool,
    "no_retry_on": _exception_classes,
    "limits": several,
}


def class_names(kind: type[BaseException]) -> list[str]:
    """Its own and its bases', by which ``on_error`` knows it in any process."""
    return [qualified_name(base) for base in kind.__mro__[:-1]]


def _modules_being_run() -> list[FrameType]:
    """The outermost first, which is the order in which modules that import each other can be loaded."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame for frame in frames if frame.f_code.co_name == "<module>"][::-1]


def _body(target: Callable[..., Any]) -> object:
    inner = inspect.unwrap(target)
    return getattr(inner, "__code__", inner)


def _is_reimport(old: Callable[..., Any], new: Callable[..., Any], *, file_runs_again: bool) -> bool:
    """Lambdas and closures share a qualified name without being the same code, so they never count.

    Nor do two wrappers that one import makes around one function.
    """
    qualname = getattr(new, "__qualname__", "<")
    has_names = "<" not in qualname and hasattr(old, "__qualname__")
    same_name = has_names and qualified_name(old) == qualified_name(new)
    return same_name and (file_runs_again or _body(old) is not _body(new))


class Registry:
    def __init__(self, shared: "Registry | None" = None) -> None:
        """It also has whatever ``shared`` has, then or later."""
        self._shared = shared
        self._by_name: dict[str, Handler] = {}
        self._names_by_target: dict[Callable[..., Any], set[str]] = {}
        self._registered_by: dict[str, CodeType | None] = {}
        self._limits: dict[str, Limit] = {}
        self.middleware: list[Middleware] = []
        self.find: Callable[[str], Handler | None] = lambda name: None
        """Gives the handlers that need no registering, which are those of canvases."""
        self._modules: list[str] = []
        if shared:
            self._note_module()

    @property
    def modules(self) -> list[str]:
        """What a new interpreter has to import to have this registry."""
        return list(dict.fromkeys([*self._modules, *(self._shared.modules if self._shared else ())]))

    def _note_module(self) -> CodeType | None:
        frames = _modules_being_run()
        for name in (frame.f_globals.get("__name__") for frame in frames):
            if name in sys.modules and name not in (*MAIN_MODULES, *self._modules):
                self._modules.append(name)
        return frames[-1].f_code if frames else None

    def add(self, handler: Handler) -> None:
        old, before = self._by_name.get(handler.name), self._registered_by.get(handler.name)
        now = self._note_module()
        again = bool(before and now and before is not now and before.co_filename == now.co_filename)
        is_another = old is not None and old.target != handler.target
        if old and is_another and not _is_reimport(old.target, handler.target, file_runs_again=again):
            message = f"Another handler is already named {handler.name!r}. Give this one its own name=..."
            raise DefinitionError(message)
        self.declare(handler.limits)
        self._by_name[handler.name], self._registered_by[handler.name] = handler, now
        self._names_by_target.setdefault(handler.target, set()).add(handler.name)

    def add_middleware(self, added: Middleware) -> None:
        middleware.check(added)
        self._note_module()
        for place, old in enumerate(self.middleware):
            if old is added or _is_reimport(old, added, file_runs_again=False):
                self.middleware[place] = added
                return
        self.middleware.append(added)

    def declare(self, limits: Iterable[Limit]) -> None:
        declared = dict(self._limits)
        for limit in limits:
            if (first := declared.setdefault(limit.name, self.limits.get(limit.name, limit))) != limit:
                raise DefinitionError(
                    f"The limit {limit.name!r} is declared twice, as {first} and as {limit}. "
                    "Declare it once and share that object, or give one of them another name."
                )
        self._limits = declared

    @property
    def limits(self) -> Mapping[str, Limit]:
        return {**self._shared.limits, **self._limits} if self._shared else self._limits

    def get(self, name: str) -> Handler | None:
        return self._by_name.get(name) or (self._shared and self._shared.get(name)) or self.find(name)

    def all(self) -> list[Handler]:
        return list({**(self._shared._by_name if self._shared else {}), **self._by_name}.values())

    def names_of(self, target: Callable[..., Any]) -> list[str]:
        return sorted(self._names_by_target.get(target, ())) or (
            self._shared.names_of(target) if self._shared else []
        )

    def name_of(self, handler: HandlerRef) -> str:
        if isinstance(handler, str):
            return checks.name("A handler's name", handler)
        if not callable(handler):
            raise checks.wrong("A handler", "a registered function or class, or its name", handler)
        names = self.names_of(handler)
        if len(names) == 1:
            return names[0]
        shown = getattr(handler, "__qualname__", handler)
        if names:
            raise DefinitionError(f"{shown} is registered as {' and '.join(names)}. Pass the name you mean.")
        raise DefinitionError(
            f"{shown} is not a registered handler. Decorate it with @queuety.handler or "
            "@shared_handler, or pass the name that the workers know it by."
        )


SHARED = Registry()
"""The handlers of ``shared_handler``, which every ``Queuety`` has."""
