"""The calls that steer, copy and delete runs."""

import secrets
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import partial
from typing import Any

from ..engine import artifacts
from ..errors import InvalidPayload
from ..operations import control, dismissing, erasing, export, overrides, purge, replaying, rewinding
from ..values import checks
from ..values.checks import Seconds
from .base import Apart, Client, as_run_id


class Managing(Client):
    def migrate(self) -> None:
        """Create or upgrade the tables. Safe to repeat, and to run from several processes at once."""
        from ..store.tables.migrate import migrate

        migrate(self._engine_apart().database)

    def pause_workflow(self, id: int, *, connection: Any = None) -> None:
        """Work in flight finishes and is recorded. Nothing else starts."""
        self._change(id, control.pause, connection)

    def resume_workflow(self, id: int, *, connection: Any = None) -> None:
        """Let a paused run go on."""
        self._change(id, control.resume, connection)

    def retry_workflow(self, id: int, *, connection: Any = None) -> None:
        """Go on from the step that failed, with fresh attempts."""
        self._change(id, control.retry, connection)

    def cancel_workflow(self, id: int, *, connection: Any = None) -> None:
        """Stop the run and undo its completed steps, newest first."""
        self._change(id, control.cancel, connection)

    def retry_compensation(self, id: int, *, held: bool = False, connection: Any = None) -> None:
        """Run again the compensations and hooks that were out of attempts.

        With ``held``, also run those that are held because their step is in doubt.
        """
        self._change(id, lambda change: control.retry_compensation(change, held=bool(held)), connection)

    def dismiss_compensation(self, id: int, *, reason: str, connection: Apart = None) -> None:
        """Record that a person has settled the compensations that are held or have failed.

        For a failed run whose compensations never began, it gives them all up, and the run cannot be retried.
        """
        why = checks.key("reason", reason.strip() if isinstance(reason, str) else reason, InvalidPayload)
        self._change(id, lambda change: dismissing.dismiss(change, why), connection, is_whole=True)

    def rewind_workflow(self, id: int, to_step: int | str, *, connection: Any = None) -> None:
        """Restore the state after ``to_step``, and go on from the next step. Nothing is undone."""
        self._change(id, lambda change: rewinding.rewind(change, to_step), connection)

    def fork_workflow(self, id: int, *, connection: Any = None) -> int:
        """Start an independent copy at the run's current step, and return its id."""
        uid = secrets.token_hex(16)
        return self._change(id, lambda change: rewinding.fork(change, uid), connection, repeatable=True)

    def export_workflow(self, id: int, *, plaintext: bool = False) -> dict[str, Any]:
        """The whole run, as a document that ``json.dumps`` takes.

        With ``queuety_encryption_keys`` it is encrypted, unless you ask for ``plaintext``.
        """
        return export.export(self._engine, as_run_id(id), plaintext=plaintext)

    def replay_workflow(self, data: Mapping[str, Any] | str | bytes, *, connection: Any = None) -> int:
        """Make a new run that goes on from an export, given as the document or as its JSON text."""
        run = export.open_document(data, self._engine.database)
        return self._write(lambda tx: replaying.replay(tx, run), connection, repeatable=False)

    def delete_workflow(self, id: int, *, connection: Apart = None) -> None:
        """Erase a finished run with its legs and ``run_workflow`` children, and free its key."""
        run_id, engine = as_run_id(id), self._own_engine
        erasing.delete_tree(
            engine, run_id, partial(self._write, connection=connection, repeatable=False, is_whole=True)
        )
        if connection is False or self._engine is engine:
            purge.delete_unused_definitions(engine)

    def purge(self, older_than: Seconds | datetime) -> int:
        """Delete the runs that finished longer ago than this, or before this moment. Returns how many."""
        return sum(self._purge_batches(older_than))

    def _purge_batches(self, older_than: Seconds | datetime, *, dry_run: bool = False) -> Iterator[int]:
        engine = self._engine_apart()
        return purge.batches(engine, purge.cutoff_for(engine, older_than), dry_run=dry_run)

    def set_limit(
        self,
        name: str,
        *,
        concurrency: int | None = None,
        rate: str | float | None = None,
        connection: Apart = None,
    ) -> None:
        """Override the code's numbers for all workers. With neither, end the override."""
        self._write(overrides.setting(self._registry, name, concurrency, rate), connection, is_whole=True)

    def put_artifact(
        self,
        id: int,
        key: str,
        content: Any,
        kind: str = "json",
        metadata: Any = None,
        *,
        connection: Any = None,
    ) -> None:
        """Store a named output with the run, outside its state. It replaces one with the same key."""
        new = artifacts.NewArtifact.of(key, content, kind, metadata)
        self._change(id, new.store, connection, repeatable=True)
