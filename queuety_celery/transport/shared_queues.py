"""Messages of another database, as when staging and production share a queue."""

from contextlib import suppress
from typing import Any
from uuid import uuid4

from .. import log_context
from ..errors import DatabaseUnavailable, SetupError
from ..store.queries import identity
from ..values.headers import SEALED
from .messages import DATABASE_HEADER, Message
from .reminders import Reminders
from .runtime import Runtime

log = log_context.get_logger(__name__)

_PASSED_ON_HEADER = "queuety_passed_on"
# Its database may have no worker at all. After that it is a lost message, which its own relay replaces.
_MOST_PASSES = 10
_reminders = Reminders()


def turn_away(runtime: Runtime, request: Any) -> bool:
    """Put a foreign message back for its own workers. One of the first release names no database."""
    database, theirs = runtime.database, request.get(DATABASE_HEADER)
    passes = request.get(_PASSED_ON_HEADER) or 0
    if not theirs or (theirs == database.identity and not passes):
        return False
    route = request.delivery_info or {}
    queue = route.get("routing_key") or ""
    try:
        database.check_schema()
        # The tables may have been made anew since this process read them.
        is_foreign = theirs != database.identity and theirs != database.read_identity()
    except (DatabaseUnavailable, SetupError):
        return False  # a message is only a prompt to look, so this is safe
    if (is_foreign or passes) and _reminders.is_due((database.identity, queue)):
        log.error("%s", identity.describe_sharing(queue), extra={log_context.ATTRIBUTE: log_context.NO_RUN})
        with suppress(DatabaseUnavailable):
            database.transact(lambda db: identity.note_shared_queue(db, queue), patience=0)
    if is_foreign and passes < _MOST_PASSES:
        headers = {DATABASE_HEADER: theirs, _PASSED_ON_HEADER: passes + 1}
        priority = route.get("priority") or 0
        of_run = runtime.relay.host.run_headers.hosts_among(request.headers or {})
        if sealed := request.get(SEALED):
            of_run = {SEALED: sealed}  # and not what was opened from it
        address = (str(uuid4()), queue, priority)
        arguments = tuple(request.args)
        message = Message(request.task, arguments, *address, own_headers=headers, run_headers=of_run)
        runtime.relay.publisher.publish([message])
    return bool(is_foreign)
