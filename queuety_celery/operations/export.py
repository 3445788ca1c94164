"""A run as a JSON document, and checking such a document before it is replayed."""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any, cast

from sqlalchemy import Connection

from ..engine.core import Engine
from ..engine.transaction import Change
from ..engine.visits import wait
from ..errors import InvalidPayload, describe
from ..model import WorkflowStatus
from ..store.db import encryption
from ..store.db.database import Database
from ..store.queries import links, run_rows, runs
from ..store.queries.links import Link, LinkStatus
from ..store.tables.migrations import earlier_formats
from ..values.formats import FORMAT, Damaged, MissingKey

_FORMAT_NAME = "queuety_celery.export"
COLUMNS = (
    *("name", "status", "compensation", "step", "step_name", "total_steps", "definition_hash"),
    *("definition_version", "idempotency_key", "error"),
)
TABLES = (
    *("blobs", "events", "snapshots", "branches", "stray_branches", "signals", "chunks", "artifacts"),
    *("checkpoints", "rounds"),
)
LINK_FIELDS = ("visit", "target_id", "status", "position", "undo_window", "is_part")
_JOB_FIELDS = ("id", "kind", "status", "queue", "priority", "details", "due_at", "attempt")
_COLLECTIONS = {**dict.fromkeys([*TABLES, "jobs", "links"], list), "needs": dict}


def _checksum(run: Any) -> str:
    return sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()


def export(engine: Engine, run_id: int, *, plaintext: bool) -> dict[str, Any]:
    run = engine.write(lambda tx: _dump(tx.lock(run_id)))
    content = {"checksum": _checksum(run), "run": run}
    if (keys := engine.database.keys) and not plaintext:
        content = {"encrypted": b64encode(keys.encrypt(json.dumps(content).encode())).decode()}
    return {"format": _FORMAT_NAME, "version": FORMAT, **content}


def _decrypted(token: Any, database: Database) -> Any:
    try:
        with database.using_keys():
            return json.loads(encryption.decrypt(b64decode(token)))
    except MissingKey as error:
        raise InvalidPayload(
            f"The export is encrypted. {error} Or export it again with plaintext=True."
        ) from None
    except (Damaged, TypeError, ValueError):
        raise damaged("what is encrypted in it is truncated or edited") from None


def _dump(change: Change) -> dict[str, Any]:
    db, run = change.db, change.run
    row = runs.summary(db, run.id)
    run.is_exported = run.status is WorkflowStatus.PAUSED
    may_go_on = run.status is not WorkflowStatus.COMPLETED and not run.undo.has_begun
    return {
        "workflow_id": run.id,
        **{column: getattr(row, column) for column in COLUMNS},
        "error": run.shown_error,
        "headers": change.context.database.open_headers(run.headers),
        "payload_digest": runs.payload_digests(db, [run.id])[run.id],
        "state": dict(run.entries),
        "details": runs.dump_details(run),
        "definition": change.definition.text,
        **{table: run_rows.read(db, run.id, table) for table in TABLES},
        "jobs": [{name: job[name] for name in _JOB_FIELDS} for job in run_rows.read(db, run.id, "jobs")],
        "needs": uids(db, sorted(wait.runs_referred_to(change, run.step)) if may_go_on else []),
        "links": list(filter(None, (_dump_link(change, link) for link in links.of_run(db, run.id)))),
    }


def _dump_link(parent: Change, link: Link) -> dict[str, Any] | None:
    """With its target, if the parent may yet need that. None for a child that it has left behind."""
    fields = {**{name: getattr(link, name) for name in LINK_FIELDS}, "status": link.status.value}
    if link.status is LinkStatus.AWAITED:
        return {**fields, "run": None}
    if link.target_id != parent.run.visit.child and not link.stays_with_run:
        return None
    child = parent.tx.try_lock(link.target_id)  # the child of a run that has been undone may have been purged
    return {**fields, "run": _dump(child)} if child else None


def uids(db: Connection, run_ids: list[int]) -> dict[str, str | None]:
    found = runs.without_state(db, run_ids)
    return {str(run_id): found[run_id].uid if run_id in found else None for run_id in run_ids}


def open_document(data: object, database: Database) -> Mapping[str, Any]:
    """The run inside an export, in today's format. It refuses one that is not whole, not ours or too new."""
    if isinstance(data, str | bytes):
        try:
            data = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise InvalidPayload(f"The export is not whole JSON ({error}). Export the run again.") from None
    if not isinstance(data, Mapping) or data.get("format") != _FORMAT_NAME:
        raise InvalidPayload("This is not an export of a run. Pass what export_workflow() returned.")
    if data.get("version") not in range(1, FORMAT + 1):
        raise InvalidPayload(
            f"The export has version {data.get('version')!r:.20}, and this release reads up to version "
            f"{FORMAT}. Replay it with the release that made it, or a newer one."
        )
    content = _decrypted(data["encrypted"], database) if "encrypted" in data else data
    run: Any = content.get("run") if isinstance(content, Mapping) else None
    try:
        intact = run is not None and content.get("checksum") == _checksum(run)
    except (TypeError, ValueError):  # json.dumps, for what is not JSON
        intact = False
    if not intact:
        message = "The export is truncated or edited: its checksum is wrong. Export the run again."
        raise InvalidPayload(message)
    try:
        run = earlier_formats.convert_export(run) if data["version"] < FORMAT else run
    except (LookupError, TypeError, ValueError, AttributeError, zlib.error) as error:
        raise damaged(f"it is no export of version {data['version']}: {describe(error)}") from None
    _require_shape(run)
    return cast(Mapping[str, Any], run)


def _require_shape(run: Any) -> None:
    """A right checksum says only that the document is as its writer left it."""
    _require_keys(run, ("workflow_id", "state", "details", "definition", *COLUMNS, *_COLLECTIONS), "the run")
    for name, kind in _COLLECTIONS.items():
        if not isinstance(run[name], kind):
            raise damaged(f"its {name} are not a {kind.__name__}")
    required: dict[str, Iterable[str]] = {table: run_rows.required_columns(table) for table in TABLES}
    required |= {"jobs": _JOB_FIELDS, "links": (*LINK_FIELDS, "run")}
    for name, keys in required.items():
        for row in run[name]:
            _require_keys(row, keys, f"one of its {name}")
    for link in run["links"]:
        if link["run"] is not None:
            _require_shape(link["run"])


def _require_keys(row: Any, keys: Iterable[str], what: str) -> None:
    if missing := [key for key in keys if not isinstance(row, Mapping) or key not in row]:
        raise damaged(f"{what} lacks {', '.join(missing)}")


def damaged(problem: object) -> InvalidPayload:
    return InvalidPayload(f"The export is damaged ({problem}). Export the run again.")
