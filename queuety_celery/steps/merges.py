"""Merging what no step's own code chose to merge: the outputs of branches, signals and other runs' states.

Such a merge never picks one of two values, unless its step says ``overwrite=True``.
"""

from collections.abc import Mapping, Sequence

from ..failure import Failure, FailureKind
from ..values import codec
from ..values.equality import is_same
from ..values.state import Entries
from .base import RunView

_NONE = "null"


def _differ(one: str, other: str) -> bool:
    """Equal values can be spelled differently, as two dicts with their keys in another order are."""
    return one != other and not is_same(codec.decode(one), codec.decode(other))


def clash_between(step: str, sources: Mapping[str, Mapping[str, str]], remedy: str) -> Failure | None:
    """``sources`` has encoded values by key, under words for where they are from."""
    first: dict[str, tuple[str, str]] = {}
    for source, texts in sources.items():
        for key, text in texts.items():
            earlier, value = first.setdefault(key, (source, text))
            if _differ(value, text):
                return _refusal(
                    f"in step {step!r}, {earlier} and {source} give {key!r:.200} different values", remedy
                )
    return None


def clash_with_state(
    step: str, run: RunView, source: str, texts: Mapping[str, str], remedy: str
) -> Failure | None:
    state, replaceable = run.state, set(run.replaceable)
    for key, text in texts.items():
        entry = state.entries.get(key, _NONE)
        if entry != _NONE and key not in replaceable and _differ(state.text(entry), text):
            return _refusal(
                f"in step {step!r}, {source} would replace state[{key!r:.200}] with another value", remedy
            )
    return None


def _refusal(problem: str, remedy: str) -> Failure:
    message = f"{problem}. {remedy}, or pass overwrite=True to let the later value win."
    return Failure(FailureKind.INVALID_STATE, message, undo=False)


def replaceable_after(
    keys: Sequence[str], before: Entries, output: Entries, by_wait: Sequence[str]
) -> list[str]:
    """The keys that a wait may replace once the output is merged. ``by_wait`` are those that one wrote."""
    written = set(by_wait)
    kept = [key for key in keys if key in written or output.get(key) in (None, before.get(key))]
    return list(dict.fromkeys([*kept, *(key for key in by_wait if before.get(key, _NONE) == _NONE)]))
