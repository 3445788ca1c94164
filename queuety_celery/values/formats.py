"""The number that stored documents carry, and the reasons why one cannot be read.

A document that uses nothing added since format 1 carries no number, because the first release refuses
every key that it does not know. Whatever adds a key or a kind raises ``FORMAT``, and gives that number
to the documents that use it.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from ..errors import QueuetyError, SetupError

T = TypeVar("T")

FORMAT = 2
"""The highest that this release can read."""


class Damaged(QueuetyError):
    """A stored value is not what any release writes. Only the code that parses one raises this."""


class Unreadable(SetupError):
    """This process cannot read a stored value, and another may."""


class NewerFormat(Unreadable):
    """A later release wrote this."""


class MissingKey(Unreadable):
    """It is encrypted under a key that this process lacks."""


def numbered(document: Mapping[str, Any], number: int) -> dict[str, Any]:
    return {**document, "format": number} if number > 1 else dict(document)


def read_number(document: Any, what: str) -> tuple[int, dict[str, Any]]:
    """The document's format, and the document without it."""
    if not isinstance(document, Mapping):
        raise Damaged(f"{what} is not a JSON object")
    rest = dict(document)
    number = rest.pop("format", 1)
    if type(number) is not int:
        raise Damaged(f"{what} has the format {number!r:.20}")
    if number > FORMAT:
        raise NewerFormat(
            f"This run uses a feature of a newer release: {what} has format {number}, and this release "
            f"reads up to {FORMAT}. Upgrade queuety_celery here."
        )
    return number, rest


def build(kind: type[T], fields: Any, what: str) -> T:
    """For a dataclass with no code of its own, so that a ``TypeError`` can only mean wrong keys."""
    try:
        return kind(**fields)
    except TypeError as error:
        raise Damaged(f"{what} does not have the expected keys: {error}") from None
