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
        """Merge ``values`` into the state of a run that is paused, failed, waiting or in a delay."""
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
        """
        why = checked_reason(reason)
        self._change(id, lambda change: mending.skip_step(change, output, why), connection, is_whole=True)

    def upgrade_workflow(
        self, id: int, workflow: WorkflowBuilder, *, reason: str | None = None, connection: Apart = None
    ) -> None:
        """Move the run to another definition, at the step with the same name."""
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
