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
        """Restore the state after ``to_step``, and go on from the next step. Nothing is undone.

        If the run jumped after that step, it takes the same jump again. A paused run stays paused, and one
        that had ended gets a fresh deadline. Queued jobs are dropped, and so is the result of a running
        handler.

        The run still owes its compensations, so a step that completes twice is undone twice. The step that it
        was at is treated as by a cancel. Consumed signals stay consumed, and unused answers to gates are
        dropped. Other signals, artifacts and independent runs are kept. Transitions and loops are counted
        anew, but cost units and started workflows are not given back. A failed child can afterwards only be
        cancelled.

        It raises ``InvalidTransition``, with the remedy, for a run that is cancelled or undone, for a leg,
        and for a child whose parent has left the step. It also does while a signal's handler, a step with a
        compensation, a child or a leg is at work, and while a failed child has steps to undo.
        """
        self._change(id, lambda change: rewinding.rewind(change, to_step), connection)

    def fork_workflow(self, id: int, *, connection: Any = None) -> int:
        """Start an independent copy at the run's current step, and return its id.

        The copy has the source's definition, state, artifacts and used budgets, and a fresh deadline. It has
        no idempotency key, parent, signals or history. It enters the step from its start, except that a delay
        keeps its due time. If it is undone, it compensates only the steps that it ran itself.
        """
        uid = secrets.token_hex(16)
        return self._change(id, lambda change: rewinding.fork(change, uid), connection, repeatable=True)

    def export_workflow(self, id: int, *, plaintext: bool = False) -> dict[str, Any]:
        """The whole run, as a document that ``json.dumps`` takes.

        With ``queuety_encryption_keys`` it is encrypted, unless you ask for ``plaintext``.

        The run's legs go with it. The inside of the document is private, and every later release reads it. A
        paused run that has been exported misses no deadline until you resume or retire it.
        """
        return export.export(self._engine, as_run_id(id), plaintext=plaintext)

    def replay_workflow(self, data: Mapping[str, Any] | str | bytes, *, connection: Any = None) -> int:
        """Make a new run that goes on from an export, given as the document or as its JSON text.

        The copy has the source's status, state, timeline, signals, chunks, artifacts and compensations, and
        copies of its legs and of the child that it waits for. Only work that was in flight runs again, and
        timers keep their due times. It keeps its idempotency key unless that is taken.

        Both runs have the same keys for the current step and for what was owed at the export. A transactional
        handler commits once in each, and cancelling either undoes the steps that they share.

        Run ids in the state are copied as they are, and mean other runs in another database. So a replay, a
        rewind or a fork that would wait for such ids is refused. A jump back by ``_next_step`` is not
        checked.

        A document that is truncated, edited or of a newer version raises ``InvalidPayload``.
        """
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
        """Delete the runs that finished longer ago than this, or before this moment. Returns how many.

        Each transaction deletes up to 500 whole runs, and a locked run is left for the next purge. A
        ``signal_id`` of an old round, and its reply, stay for as long as keys do. Runs from
        ``start_workflows`` can outlive their parent, and keep its id.
        """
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
        """Override the code's numbers for all workers. With neither, end the override.

        It outlasts restarts and deploys. A number that you leave out stays as it is, and work that holds a
        slot goes on.
        """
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
        """Store a named output with the run, outside its state. It replaces one with the same key.

        It is committed at once. Content and metadata can take 8 MiB together, and ``kind`` is your own label.
        """
        new = artifacts.NewArtifact.of(key, content, kind, metadata)
        self._change(id, new.store, connection, repeatable=True)
