"""The calls that mend a run. Each adds an event with who did it, why, and what was there before."""

from collections.abc import Iterable

from ..builder import WorkflowBuilder
from ..builder.base import Payload
from ..engine import limits
from ..errors import InvalidPayload
from ..operations import mending, upgrading
from ..values import checks
from ..values.state import entries_of
from .base import Apart, Client


class Mending(Client):
    def update_state(
        self,
        id: int,
        values: Payload,
        *,
        remove: Iterable[str] = (),
        reason: str | None = None,
        connection: Apart = None,
    ) -> None:
        """Merge ``values`` into the state of a run that is paused, failed, waiting or in a delay.

        A failed run stays failed. A wait or a delay reads the state again, and may end. The items of a
        ``for_each`` that has begun do not change, and neither does the state of a child or a leg: mend that
        by its own id. If the change gives the run another key of a limit, it waits for that key's slot, and
        it is refused if the run has children or steps to undo.
        """
        if isinstance(remove, str) or not isinstance(remove, Iterable):
            raise checks.wrong("remove", "a list of state keys", remove, InvalidPayload)
        entries = entries_of(values, "values")
        keys, why = list(dict.fromkeys(remove)), checked_reason(reason)
        if both := entries.keys() & set(keys):
            raise InvalidPayload(f"The key {min(both)!r} is both set and removed. Leave it out of one.")
        self._change(
            id, lambda change: mending.update_state(change, entries, keys, why), connection, is_whole=True
        )

    def skip_step(
        self, id: int, output: Payload = None, *, reason: str | None = None, connection: Apart = None
    ) -> None:
        """Go on as if the current step had returned ``output``. With one, the step counts as completed.

        If the run failed in a signal's handler, this discards that signal instead.

        It suits a step that has failed or is backing off, and ends a delay or a wait early. The step's child
        or legs are undone first. A paused run stays paused, and one that missed its deadline must be retried
        first. A failed leg cannot be skipped: mend it, and retry its parent.
        """
        why = checked_reason(reason)
        self._change(id, lambda change: mending.skip_step(change, output, why), connection, is_whole=True)

    def upgrade_workflow(
        self, id: int, workflow: WorkflowBuilder, *, reason: str | None = None, connection: Apart = None
    ) -> None:
        """Move the run to another definition, at the step with the same name.

        The run keeps its status, its name, the current step's idempotency keys and what it owes. Steps that
        are added before that step do not run, but a compensation that is added to a completed step is owed.
        If the step differs, a delay or a wait begins again and a handler gets fresh attempts, while a fan-out
        or a child goes on. A new deadline counts from the same moment as the old one, or from now.

        It raises ``DefinitionError``, and changes nothing, in these cases:

        - No step has that name. An unnamed step matches only one with its position, kind and handler.
        - The step has begun its branches or its child, and its kind, branches, mode, quorum, list or batch
          size would change.
        - A completed step would come again, or a gate that has been rejected is gone.
        - A step or a child that may need undoing would lose its compensation or its ``partial=True``.
        - A compensation is added for which the run has not kept the state, or to a child or a leg that has
          started.
        - The run is past the new deadline, or ``with_limit`` has other limits.
        """
        if not isinstance(workflow, WorkflowBuilder):
            raise checks.wrong("workflow", "a builder from queuety.workflow(name)", workflow)
        definition, why = workflow._definition, checked_reason(reason)
        if definition.limits_runs:
            limits.refuse_nesting(definition, self._registry)
        routes = self._routes_for(definition)
        self._change(
            id, lambda change: upgrading.upgrade(change, definition, routes, why), connection, is_whole=True
        )


def checked_reason(reason: str | None) -> str | None:
    return None if reason is None or reason == "" else checks.key("reason", reason, InvalidPayload)
