"""The number of the stored format, and the reasons why a stored value cannot be read."""

from ..errors import QueuetyError, SetupError

FORMAT = 3
"""Of runs and exports. A migration converts older runs, and a worker leaves newer ones to others."""


class Damaged(QueuetyError):
    """A stored value is not what any release writes. Only the code that parses one raises this."""


class Unreadable(SetupError):
    """This process cannot read a stored value, and another may."""


class NewerFormat(Unreadable):
    """A later release wrote this."""


class MissingKey(Unreadable):
    """It is encrypted under a key that this process lacks."""

    key_name = ""


def wrong_format(number: int) -> QueuetyError:
    if number < FORMAT:
        return Damaged("the migration could not convert it")
    return NewerFormat(
        f"This run was stored by a newer release: it has format {number}, and this release reads {FORMAT}. "
        "Upgrade queuety_celery here."
    )
