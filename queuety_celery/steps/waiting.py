"""What all waits share: reminders, an optional time-out, and where to go when that comes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from typing_extensions import Self

from ..errors import DefinitionError
from ..failure import Failure, FailureKind
from ..values import checks, codec
from ..values.equality import is_same
from ..values.state import entries_of
from . import merges
from .base import RunView, Step
from .outcomes import Advance
from .targets import Target


@dataclass(frozen=True, kw_only=True)
class Waiting(Step):
    result_key: str | None = None
    timeout: float | None = None
    on_timeout: Target | None = None
    reminders: Sequence[Sequence[Any]] = ()
    overwrite: bool = True

    def __post_init__(self) -> None:
        if self.result_key is not None:
            checks.result_key("result_key", self.result_key)
        if self.on_timeout is not None and self.timeout is None:
            raise DefinitionError(f"Step {self.name!r} has on_timeout but no timeout. Add timeout=...")

    def targets(self) -> list[tuple[str, Target]]:
        return [*([("timeout", self.on_timeout)] if self.on_timeout else []), *super().targets()]

    def with_targets(self, new: Callable[[Target], Target]) -> Self:
        return replace(super().with_targets(new), on_timeout=self.on_timeout and new(self.on_timeout))

    def other_handlers(self) -> list[str]:
        return [*super().other_handlers(), *(handler for _, handler in self.reminders)]

    def stored(self, result: Any) -> Advance:
        """The outcome of a wait that has a ``result_key``."""
        return Advance(entries_of({self.result_key: result}, "state"), replaceable=[str(self.result_key)])

    def merged(self, run: RunView, sources: Mapping[str, Mapping[str, str]]) -> Advance | Failure:
        """The outcome of one that has none. ``sources`` are as for ``merges.clash_between``."""
        if not self.overwrite:
            if clash := merges.clash_between(self.title, sources, "Give the step a result_key"):
                return clash
            remedy = "Correct or remove that key with update_state and retry, give the step a result_key"
            for source, texts in sources.items():
                if clash := merges.clash_with_state(self.title, run, source, texts, remedy):
                    return clash
        output = {key: text for texts in sources.values() for key, text in texts.items()}
        for key in output.keys() & run.state.entries.keys():
            # The text of a UUID, as a webhook sends it, must not take the place of the UUID.
            if output[key].startswith('"') and is_same(run.state.get(key), codec.decode(output[key])):
                output[key] = run.state.text(run.state.entries[key])
        return Advance(output, replaceable=list(output))

    def timing(self) -> dict[str, Any]:
        """The fields of ``Await`` that are about time."""
        on_timeout: Advance | Failure | None = None
        if self.on_timeout:
            on_timeout = Advance(goto=str(self.on_timeout), timed_out=True)
        elif self.timeout is not None:
            message = f"step {self.title!r} timed out, after its timeout of {self.timeout:g} s."
            on_timeout = Failure(FailureKind.WAIT_TIMEOUT, message)
        return {"timeout": self.timeout, "on_timeout": on_timeout, "reminders": self.reminders}
