"""What one app's canvases share: starting them, and compiling the signatures that replace a task."""

from collections.abc import Mapping
from typing import Any

from celery import Celery

from ...builder.base import Dispatch
from ...definition import IdempotencyKey
from ...errors import DefinitionError, QueuetyError
from ...handlers.calling import AttemptFailed
from ...handlers.context import JobFacts
from ...steps.canvas import CALLS, IS_SAGA, RESULT
from ...steps.outcomes import Replacement
from ...values import codec
from ...values.state import entries_of
from ..host_tasks.routes import Routes
from .compiling import OUTPUT, Compiler, definition_of, end_early_at
from .flattening import Given
from .values import Values

MOST_RUNS_ABOVE = 100


class Canvases:
    def __init__(self, app: Celery, dispatch: Dispatch) -> None:
        self.app = app
        self.routes = Routes(app)
        self.values = Values(app)
        self._dispatch = dispatch

    def _compiler(self) -> Compiler:
        return Compiler(self.app, self.routes, self.values)

    def start(
        self,
        signature: Any,
        given: Given,
        name: str | None,
        key: IdempotencyKey | None,
        headers: Any,
        db: Any,
    ) -> int:
        document, payload = self._compiler().compile_root(signature, given, name)
        if key:  # so that the key conflicts with other tasks, as it does with other arguments
            payload["shape"] = codec.digest(document["steps"])
        return self._dispatch.one(definition_of(document), payload, key, headers, db)

    def start_callback(self, compiled: Any, argument: Any, key: str) -> None:
        """A link or an errback, as a run of its own. The key makes that happen once."""
        document, payload = compiled
        once = IdempotencyKey(key, any_payload=True)
        self._dispatch.one(definition_of(document), {**payload, RESULT: argument}, once, None, False)

    def replacement(
        self, signature: Any, facts: JobFacts, *, is_saga: bool, output: Mapping[str, Any] | None = None
    ) -> Replacement:
        """With ``output``, a last step turns the result into the output of a ``task_step``."""
        try:
            if facts.depth >= MOST_RUNS_ABOVE:
                raise DefinitionError(
                    f"Tasks have replaced each other {MOST_RUNS_ABOVE} levels deep, which is the limit. To "
                    "go on page by page, give retry() the next page as its argument."
                )
            compiler = self._compiler()
            document, payload = compiler.compile(signature, Given())
            if compiler.has_compensations and not is_saga:
                raise DefinitionError(
                    "The replacement has compensate=, but the canvas was not started as a saga, so a later "
                    "failure would undo nothing. Set compensate= on one of the canvas's own tasks too."
                )
            payload.update({IS_SAGA: True} if is_saga else {})
            if output is not None:
                end_early_at(document, OUTPUT)
                document["steps"].append({"kind": "task", "name": OUTPUT, "handler": OUTPUT})
                payload[CALLS] = {**payload.get(CALLS, {}), OUTPUT: output}
            return Replacement(document, entries_of(payload, "the replacement"))
        except (QueuetyError, TypeError) as error:
            raise AttemptFailed(error, None, has_returned=True) from None
