"""Answering within seconds while a database does not.

A driver cannot be interrupted, so the work is done in another thread, and left behind if need be.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial, wraps
from typing import Any, TypeVar

from flask import current_app, request

from ..admin import Admin
from ..errors import DatabaseUnavailable
from ..process import PerProcess
from .guard import Authenticate

T = TypeVar("T")

_SUSPECT_AFTER_SECONDS = 0.5
_ANSWER_SECONDS = 3.5
# By name, since each driver, Django and SQLAlchemy has classes of its own.
_OUTAGES = {"OperationalError", "InterfaceError", "ConnectionError", "TimeoutError"}
_NO_LOGIN = "Your login cannot be checked, because the site's database is not answering. Try again shortly."

# They last, because a login may keep a connection in each thread.
_threads = PerProcess(lambda: ThreadPoolExecutor(32, "queuety-dashboard"))


def _start(work: Callable[[], T]) -> Future[T]:
    return _threads.get().submit(copy_context().run, work)


def _promptly(work: Callable[[], T], otherwise: str) -> T:
    future = _start(work)
    if not wait([future], _ANSWER_SECONDS).done:
        future.cancel()
        raise DatabaseUnavailable(otherwise)
    return future.result()


def watch_login(authenticate: Authenticate) -> Authenticate:
    def watched(environ: dict[str, Any]) -> str | None:
        try:
            return _promptly(partial(authenticate, environ), _NO_LOGIN)
        except Exception as error:
            if _OUTAGES.isdisjoint(kind.__name__ for kind in type(error).__mro__):
                raise
            # Only in the log, since the visitor may be anybody.
            current_app.logger.warning("The dashboard's authenticate failed: %r", error)
            raise DatabaseUnavailable(_NO_LOGIN) from None

    return watched


def watch_view(admin: Admin, view: Callable[..., Any]) -> Callable[..., Any]:
    """A view may take as long as it needs, while the database answers other questions."""

    def probe() -> None:
        silence = f"The database at {admin.database_name} has not answered for {_ANSWER_SECONDS} seconds."
        _promptly(admin.inspector.now, silence)

    @wraps(view)
    def watched(**arguments: Any) -> Any:
        if acts := request.method == "POST":
            probe()  # or the action would be carried out whenever the database came back
        future = _start(partial(view, **arguments))
        while not wait([future], _SUSPECT_AFTER_SECONDS).done:
            try:
                probe()
            except DatabaseUnavailable as error:
                if future.cancel() or not acts:
                    raise
                if not future.done():
                    raise DatabaseUnavailable(
                        f"{error} The action may still take effect. Look at the run before you repeat it."
                    ) from None
        return future.result()

    return watched
