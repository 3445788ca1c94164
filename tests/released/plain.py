"""What the API returns, as JSON values that two releases can compare."""

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import datetime
from decimal import Decimal
from enum import Enum
from hashlib import sha256
from itertools import zip_longest

from tests.released.changed_defaults import NEW_HASHES

_ABSENT = object()
_DATA = {
    "state",
    "state_after",
    "output",
    "before",
    "data",
    "given",
    "headers",
    "content",
    "metadata",
    "progress",
}
_LEFT_OUT_IF_NONE = {"error", "item_index", "given", "headers", "output", "branch", "artifacts"}


def plain(value):
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | Iterator):
        return [plain(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, datetime):
        return value.isoformat()
    return repr(value) if isinstance(value, Decimal) else value


def shortened(value):
    """With a hash for the rest of each long text, which keeps the recordings small."""
    if isinstance(value, dict):
        return {key: shortened(item) for key, item in value.items()}
    if isinstance(value, list):
        return [shortened(item) for item in value]
    if isinstance(value, str) and len(value) > 400:
        return f"{value[:20]}... {len(value)} characters, {sha256(value.encode()).hexdigest()[:16]}"
    return value


def differences(recorded, found, path="", *, is_data=False):
    """A line for each. The API may have gained fields since, but a user's data must be exactly the same."""
    if isinstance(recorded, dict) and isinstance(found, dict):
        added = [key for key in found if key not in recorded and (is_data or key in _LEFT_OUT_IF_NONE)]
        return [
            line
            for key in (*recorded, *added)
            for line in differences(
                recorded.get(key, _ABSENT),
                found.get(key, _ABSENT),
                f"{path}.{key}",
                is_data=is_data or key in _DATA,
            )
        ]
    if isinstance(recorded, list) and isinstance(found, list):
        pairs = enumerate(zip_longest(recorded, found, fillvalue=_ABSENT))
        return [
            line for index, pair in pairs for line in differences(*pair, f"{path}[{index}]", is_data=is_data)
        ]
    if path.endswith(".definition_hash") and NEW_HASHES.get(recorded) == found:
        return []
    if path.endswith((".error", ".error.message")) and _by_title(recorded) == found:
        return []
    if path.endswith(".in_doubt") and (recorded, found) == (_ABSENT, []):
        return []
    if recorded == found and isinstance(recorded, bool) == isinstance(found, bool):
        return []
    return [f"{path} was {_shown(recorded)}, and is {_shown(found)}"]


def _by_title(error):
    """An error names a step that has no name by what it does, where it gave its position."""
    return (
        error.replace("step '2' has gone back", "step 'repeat' has gone back")
        if isinstance(error, str)
        else error
    )


def _shown(value):
    return "absent" if value is _ABSENT else f"{value!r:.300}"
