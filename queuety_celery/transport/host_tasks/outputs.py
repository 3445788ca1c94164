"""What the handler of a ``task_step`` returns for its task's result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import InvalidPayload
from ...values import codec, records
from ...values.state import NEXT_STEP


class StepOutput(NamedTuple):
    task_name: str
    result_key: str | None
    keeps_any_value: bool
    """As a branch of ``for_each`` does."""
    on_ignore: str | None
    """Where the run goes after ``Ignore``, if this handler may choose that."""

    def of(self, value: Any) -> Any:
        if self.result_key is not None:
            return {self.result_key: value}
        if (
            self.keeps_any_value
            or value is None
            or isinstance(value, Mapping)
            or records.is_class(type(value))
        ):
            return value
        try:
            codec.encode(value)
        except InvalidPayload:
            return None  # such as a model instance, which nobody has asked for
        return {self.task_name.lstrip("_"): value}

    def of_ignored(self) -> dict[str, str] | None:
        return {NEXT_STEP: self.on_ignore} if self.on_ignore else None
