"""Handlers and workflows for code that does not know its app, as ``shared_task`` is for tasks."""

from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Any, TypeVar, overload

from typing_extensions import Unpack

from .builder import WorkflowBuilder
from .builder.base import Dispatch, Headers, Key, Keys, Payload
from .client import HandlerOptions, Queuety, attached_to, new_plan
from .client.dispatcher import Dispatcher
from .definition import Definition
from .errors import SetupError
from .handlers.registry import SHARED, Handler, Registry
from .limit import Limit

F = TypeVar("F", bound=Callable[..., Any])


def current_or_none() -> Queuety | None:
    # Not celery.current_app, which would make an app of its own the default if there is none yet.
    state: Any = import_module("celery._state")
    app = state._tls.current_app or state.default_app
    return app and attached_to(app)


def current_queuety() -> Queuety:
    """The ``Queuety`` of the current Celery app."""
    if (found := current_or_none()) is None:
        raise SetupError(
            "The current Celery app has no Queuety. Import the module that calls Queuety(app) first. For "
            "other threads to find that app too, call app.set_default() there."
        )
    return found


@overload
def shared_handler(target: F, /) -> F: ...


@overload
def shared_handler(**options: Unpack[HandlerOptions]) -> Callable[[F], F]: ...


def shared_handler(target: Any = None, **options: Any) -> Any:
    """As ``Queuety.handler``, for every ``Queuety`` of the process, whenever that is made."""

    def register(target: F) -> F:
        SHARED.add(Handler.declare(target, **options))
        return target

    return register if target is None else register(target)


def shared_workflow(name: str, *, state: type | None = None) -> WorkflowBuilder:
    """As ``Queuety.workflow``. Each dispatch goes through the ``Queuety`` that is current then."""
    return WorkflowBuilder(new_plan(name, state), _CurrentRegistry(), _CurrentDispatch(state))


class _CurrentRegistry(Registry):
    """The shared handlers, and those of the current ``Queuety`` if there is one yet."""

    @staticmethod
    def _real() -> Registry:
        queuety = current_or_none()
        return queuety._registry if queuety else SHARED

    def get(self, name: str) -> Handler | None:
        return self._real().get(name)

    def names_of(self, target: Callable[..., Any]) -> list[str]:
        return SHARED.names_of(target) or self._real().names_of(target)

    def declare(self, limits: Iterable[Limit]) -> None:
        SHARED.declare(limits)


class _CurrentDispatch:
    def __init__(self, state: type | None) -> None:
        self._state = state

    def through(self, client: Any) -> Dispatch:
        return Dispatcher(client, self._state)

    def one(self, definition: Definition, payload: Payload, key: Key, given: Headers, db: Any) -> int:
        return self.through(current_queuety()).one(definition, payload, key, given, db)

    def many(
        self, definition: Definition, payloads: Iterable[Payload], keys: Keys, given: Headers, db: Any
    ) -> list[int]:
        return self.through(current_queuety()).many(definition, payloads, keys, given, db)
