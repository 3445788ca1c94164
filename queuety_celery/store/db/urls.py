"""Reading and showing the database's address."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from ...errors import SetupError
from .dialects import MYSQL

EXAMPLE = "mysql+pymysql://user:password@host/database"
_ASYNC_DRIVERS = {"aiomysql", "asyncmy"}
_OTHER_DRIVERS = {*_ASYNC_DRIVERS, "mysqlconnector", "mariadbconnector", "cymysql", "pyodbc"}
_COMMON_OPTIONS = {"charset", "unix_socket", "connect_timeout", "ssl_ca", "ssl_cert", "ssl_key"}


@dataclass(frozen=True)
class Address:
    """A URL with driver arguments that no URL can carry."""

    url: URL
    connect_args: Callable[[], Mapping[str, Any]] = field(default=dict, repr=False)
    """Asked for each new connection, since a password may be a token that expires."""


def parse(target: object) -> URL:
    # No message here repeats the text: it may hold a password.
    try:
        url = make_url(target)  # type: ignore[arg-type]
    except (ArgumentError, ValueError):
        raise SetupError(f"The database URL cannot be read. Write it like {EXAMPLE}.") from None
    if "@" in (url.host or "") or ("@" in (url.database or "") and url.get_backend_name() in MYSQL):
        raise SetupError("The database URL has more than one '@'. Write an '@' in the password as %40.")
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise SetupError("Workers cannot share an in-memory database. Name a file: sqlite:///queuety.db.")
        return url.set(drivername="sqlite") if url.drivername == "sqlite+aiosqlite" else url
    if url.get_backend_name() not in MYSQL:
        raise SetupError(
            f"The database must be MySQL, MariaDB or SQLite, not {url.get_backend_name()}. "
            f"Use a URL like {EXAMPLE}."
        )
    if not url.database:
        raise SetupError(f"The URL {show(url)} names no database. Write it like {EXAMPLE}.")
    # The mysql dialect serves MariaDB too, and PyMySQL is the driver that is always installed.
    driver = url.drivername.partition("+")[2]
    if driver in _OTHER_DRIVERS and (foreign := url.query.keys() - _COMMON_OPTIONS):
        raise SetupError(
            f"Workflows connect with PyMySQL in place of {driver}, and it may not know the URL's option "
            f"{min(foreign)!r}. Give queuety_url as {EXAMPLE}, with PyMySQL's own options."
        )
    return url.set(drivername=f"mysql+{'pymysql' if not driver or driver in _OTHER_DRIVERS else driver}")


def require_usable(url: URL, what: str, *, may_be_async: bool = False) -> None:
    """For an engine or a connection of the host's, whose driver cannot be exchanged."""
    driver = url.get_driver_name()
    if driver in _OTHER_DRIVERS and not (may_be_async and driver in _ASYNC_DRIVERS):
        raise SetupError(
            f"{what} uses the driver {driver}. Use PyMySQL or mysqlclient for it, as in {EXAMPLE}."
        )


def show(url: URL) -> str:
    """The query goes too, since drivers accept a password there."""
    return url.set(query={}).render_as_string(hide_password=True)
