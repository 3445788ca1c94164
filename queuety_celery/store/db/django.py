"""Django's database as ours: its settings as an address, and its transaction as a SQLAlchemy connection."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from django.conf import ENVIRONMENT_VARIABLE, settings
from django.db import connections
from sqlalchemy import URL, Connection, Engine, NullPool
from sqlalchemy.exc import DBAPIError

from ...errors import DatabaseUnavailable, QueuetyError, SetupError
from .urls import Address

_lent: ContextVar["_Lent"] = ContextVar("queuety_django_connection")


def default_address() -> Address | None:
    """None outside a Django project, and in one without a database."""
    if not (settings.configured or ENVIRONMENT_VARIABLE in os.environ):
        return None
    django_db: Any = connections["default"]
    if django_db.settings_dict["ENGINE"] == "django.db.backends.dummy":
        return None
    if django_db.vendor == "sqlite" and django_db.is_in_memory_db():
        raise SetupError(
            "Django's database 'default' is in memory, where no worker can reach it. "
            "In tests, use queuety_celery.testing.WorkflowKit."
        )
    url = _url_of(django_db)
    return Address(url) if django_db.vendor == "sqlite" else Address(url, _connect_args)


def _connect_args() -> dict[str, Any]:
    """Django's own, so that TLS, sockets, option files and a backend's tokens all carry over."""
    django_db: Any = connections["default"]
    return {k: v for k, v in django_db.get_connection_params().items() if k not in ("conv", "autocommit")}


def _url_of(django_db: Any) -> URL:
    given = django_db.settings_dict
    if django_db.vendor == "sqlite":
        return URL.create("sqlite", database=str(given["NAME"]))
    if django_db.vendor != "mysql":
        raise SetupError(
            f"Django's database {django_db.alias!r} is {django_db.display_name}, and workflows need MySQL or "
            "MariaDB. Set CELERY_QUEUETY_URL to one, and dispatch from transaction.on_commit()."
        )
    driver = "pymysql" if django_db.Database.__name__ == "pymysql" else "mysqldb"
    host = None if given["HOST"].startswith("/") else given["HOST"] or None
    port = int(given["PORT"]) if given["PORT"] else None
    return URL.create(f"mysql+{driver}", given["USER"] or None, None, host, port, given["NAME"] or None)


@contextmanager
def joined(django_db: Any) -> Iterator[Connection | None]:
    """None outside ``atomic()``, where there is no transaction to join."""
    url = _url_of(django_db)
    if django_db.get_autocommit():
        return (yield None)
    django_db.validate_thread_sharing()
    django_db.validate_no_broken_transaction()
    try:
        with django_db.wrap_database_errors, _drivers_errors(), _connect(url, django_db) as db:
            yield db
    except BaseException as error:
        # As the ORM does: a deadlock has undone the caller's writes too, so later ones must not commit.
        is_of_database = isinstance(error, DatabaseUnavailable) or not isinstance(error, QueuetyError)
        if django_db.in_atomic_block and is_of_database:
            django_db.set_rollback(True)
        raise


def lend(django_db: Any) -> Connection:
    """Its open connection, for work of any kind. Committing and closing it do nothing."""
    db = _connect(_url_of(django_db), django_db)
    if getattr(db.dialect, "server_version_info", None) is None:
        db.dialect.initialize(db)
        db.rollback()
    return db


def _connect(url: URL, django_db: Any) -> Connection:
    token = _lent.set(_Lent(django_db.connection))
    try:
        return _engine(url, django_db.Database).connect()
    finally:
        _lent.reset(token)


@contextmanager
def _drivers_errors() -> Iterator[None]:
    try:
        yield
    except DBAPIError as error:
        raise error.orig or error from None


@cache
def _engine(url: URL, driver: Any) -> Engine:
    # Not create_engine(), whose set-up statements would alter Django's session.
    dialect: Any = url.get_dialect()
    return Engine(NullPool(_lent.get), dialect(dbapi=driver), url, hide_parameters=True)


class _Lent:
    """Django's connection, whose transaction and life stay Django's."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw

    def __getattr__(self, name: str) -> Any:
        return getattr(self._raw, name)

    def commit(self) -> None: ...

    def rollback(self) -> None: ...

    def close(self) -> None: ...
