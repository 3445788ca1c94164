"""With encryption, a message carries its run's headers sealed. They are opened before any task signal."""

from contextlib import suppress
from typing import Any

from ..store.db.database import Database
from ..values import codec, headers
from ..values.formats import Damaged, MissingKey
from ..values.headers import SEALED
from .messages import JOB_TASK

_OPENED = "queuety_opened"


def _opened(database: Database, sealed: str) -> dict[str, Any]:
    return headers.decode(database.open_headers(codec.dump_json({SEALED: sealed})))


def open_on_receipt(database: Database, request: Any) -> None:
    """For ``task_received``. The pool makes the task's context from the request's dict."""
    fields = request.request_dict
    if request.type == JOB_TASK and SEALED in fields:
        with suppress(MissingKey, Damaged):
            opened = _opened(database, fields[SEALED])
            fields.update({**opened, _OPENED: True})
            if isinstance(fields.get("headers"), dict):  # Sentry's copy, which becomes request.headers
                fields["headers"] = {**fields["headers"], **opened}


def why_unopened(database: Database, context: Any) -> Exception | None:
    try:
        if not context.get(_OPENED):
            _opened(database, context.get(SEALED))
    except MissingKey as error:
        return error
    except Damaged as error:
        return MissingKey(f"Its message's headers cannot be opened: {error}.")
    return None
