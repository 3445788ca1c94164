"""The steps that run handlers, loop and sleep."""

from collections.abc import Mapping, Sequence
from typing import Any

from typing_extensions import Self

from ..errors import DefinitionError
from ..handlers.registry import DataHandler, HandlerRef, ItemHandler, StateHandler
from ..model import ForEachMode, ForEachModeName
from ..steps.delay import Delay
from ..steps.for_each import ForEach
from ..steps.parallel import Parallel
from ..steps.repeat import Repeat
from ..steps.then import Then
from ..values import checks
from ..values.checks import Seconds
from .base import BuilderBase, encoded


class WorkSteps(BuilderBase):
    def then(self, handler: StateHandler, name: str | None = None) -> Self:
        """Run ``handler(state)`` and merge the dict that it returns into the state."""
        return self._add(Then, name, handler=self._registry.name_of(handler))

    def parallel(
        self,
        handlers: Sequence[StateHandler | BuilderBase],
        name: str | None = None,
        *,
        overwrite: bool = False,
    ) -> Self:
        """Run the handlers and legs side by side on the same state, and merge their outputs.

        Two that give one key different values fail the run, unless ``overwrite`` lets the later one win.
        """
        if not isinstance(handlers, list | tuple):
            raise checks.wrong("handlers", "a list of handlers", handlers)
        return self._add(
            Parallel, name, branches=[self._branch(one) for one in handlers], overwrite=bool(overwrite)
        )

    def _branch(self, given: HandlerRef | BuilderBase) -> str | Mapping[str, Any]:
        return given._as_child() if isinstance(given, BuilderBase) else self._registry.name_of(given)

    def for_each(
        self,
        items_key: str,
        handler: ItemHandler | BuilderBase,
        result_key: str | None = None,
        *,
        mode: ForEachMode | ForEachModeName = "all",
        quorum: int | None = None,
        reducer: DataHandler | None = None,
        name: str | None = None,
        max_concurrency: int | None = None,
        keep_results: bool = True,
        item_key: str = "item",
        batch_size: int = 1,
    ) -> Self:
        """Run ``handler(state, item, index)``, or a leg, for each item of ``state[items_key]``.

        The aggregate goes under ``result_key``, by default ``<name>_results``. It has ``mode``, ``quorum``,
        the counts ``total``, ``succeeded`` and ``failed``, and these:

        - ``results``: ``index``, ``item`` and ``output`` for each success. With ``keep_results=False``, only
          the reducer gets them.
        - ``failures``: ``index``, ``item`` and ``error_message`` for each failure.
        - ``winner``: the success with the lowest index, or None.

        ``reducer(state, aggregate)`` gives the step's output, and retrying it repeats no branch. A leg gets
        its item under ``item_key``.

        With ``batch_size``, one task runs that many items in turn, and ``max_concurrency`` counts batches.
        Results are recorded together every 0.1 s, so a crash may repeat several items, each in a task of its
        own and with no attempt lost. An item is recorded at once if its handler is transactional or has a
        ``timeout``, or if the compensation is ``partial``. A failed item is retried in its own task, and
        shows in the timeline and not in Flower. Legs, and items under a limit, are not batched.
        """
        branch = self._branch(handler)
        if isinstance(branch, str) and (known := self._registry.get(branch)) and not known.takes_item:
            raise DefinitionError(
                f"{branch} would not get its item, so every branch would do the same. Give task_step "
                'args=["item"], or give the task a parameter named item.'
            )
        return self._add(
            ForEach,
            name,
            items_key=items_key,
            handler=branch,
            item_key=item_key,
            result_key=result_key,
            mode=checks.choice("mode", mode, ForEachMode).value,
            quorum=quorum,
            reducer=None if reducer is None else self._registry.name_of(reducer),
            max_concurrency=max_concurrency,
            keep_results=bool(keep_results),
            batch_size=batch_size,
        )

    def repeat_until(
        self,
        target_step: str,
        state_key: str | None = None,
        expected: Any = True,
        *,
        condition: StateHandler | None = None,
        max_iterations: int | None = None,
        name: str | None = None,
    ) -> Self:
        """Go back to ``target_step`` until ``state[state_key] == expected``, or ``condition(state)``.

        ``max_iterations`` is how often it may go back: with 10, the body runs up to 11 times, and needing
        more fails the run with ``BudgetExceeded``. ``condition`` is a handler, or a class with
        ``matches(state)``.
        """
        return self._repeat(True, target_step, state_key, expected, condition, max_iterations, name)

    def repeat_while(
        self,
        target_step: str,
        state_key: str | None = None,
        expected: Any = True,
        *,
        condition: StateHandler | None = None,
        max_iterations: int | None = None,
        name: str | None = None,
    ) -> Self:
        """Go back to ``target_step`` while ``state[state_key] == expected``, or ``condition(state)``."""
        return self._repeat(False, target_step, state_key, expected, condition, max_iterations, name)

    def _repeat(
        self,
        until: bool,
        target: str,
        state_key: str | None,
        expected: Any,
        condition: StateHandler | None,
        max_iterations: int | None,
        name: str | None,
    ) -> Self:
        fields = {"target": target, "until": until, "state_key": state_key, "max_iterations": max_iterations}
        asks = None if condition is None else self._registry.name_of(condition)
        return self._add(Repeat, name, expected=encoded("expected", expected), condition=asks, **fields)

    def delay(
        self,
        seconds: Seconds = 0,
        minutes: float = 0,
        hours: float = 0,
        days: float = 0,
        *,
        until_key: str | None = None,
        name: str | None = None,
    ) -> Self:
        """Wait for the sum of the arguments, or until the moment in ``state[until_key]``.

        A length counts from when the run reaches the step. A missing key or a naive datetime fails the run.
        """
        length = checks.duration("delay", seconds, minutes, hours, days)
        return self._add(Delay, name, seconds=length, until_key=until_key)
