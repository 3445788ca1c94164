"""Which of Django's databases is the one that holds the workflows."""

import os
from typing import Any
from weakref import WeakKeyDictionary

from django.conf import settings
from django.db import DEFAULT_DB_ALIAS

from ...client.base import Client
from ...store.db import urls

Place = tuple[str, str, str]

_THIS_MACHINE = ("", "localhost", "127.0.0.1", "::1")
_places: dict[str, Place] = {}
_found: WeakKeyDictionary[Client, list[str]] = WeakKeyDictionary()


def _place(is_sqlite: bool, name: Any, host: Any, port: Any) -> Place:
    if is_sqlite:
        return os.path.realpath(name or ""), "", ""
    is_local = (host or "") in _THIS_MACHINE or host.startswith("/")
    return name or "", "" if is_local else host.lower(), str(port or 3306)


def note_settings() -> None:
    """At start-up, before a test runner renames the databases."""
    for alias, given in settings.DATABASES.items():
        engine = given.get("ENGINE", "")
        is_sqlite = "sqlite" in engine or "spatialite" in engine
        port = given.get("PORT") or ("postg" in engine and 5432)
        _places[alias] = _place(is_sqlite, given.get("NAME"), given.get("HOST"), port)


def has_own_url(client: Client) -> bool:
    return bool(client._url or client.app.conf.get("queuety_url"))


def of_workflows(client: Client) -> list[str]:
    """The default alias comes first. It is empty if the workflows have a database of their own."""
    if client not in _found:
        place = _places.get(DEFAULT_DB_ALIAS)
        if given := client._url or client.app.conf.get("queuety_url"):
            url = urls.parse(getattr(given, "url", given))
            place = _place(url.get_backend_name() == "sqlite", url.database, url.host, url.port)
        same = [alias for alias in _places if _places[alias] == place]
        _found[client] = sorted(same, key=lambda alias: alias != DEFAULT_DB_ALIAS)
    return _found[client]
