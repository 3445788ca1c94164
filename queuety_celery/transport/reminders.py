"""Saying a thing when it begins, and then only now and then."""

import time
from collections.abc import Hashable

REMIND_SECONDS = 60
_MOST_SUBJECTS = 1000


class Reminders:
    """It takes no lock, so it may cross a fork. At worst, two threads both speak."""

    def __init__(self) -> None:
        self._last: dict[Hashable, float] = {}

    def is_due(self, subject: Hashable = None) -> bool:
        now, last = time.monotonic(), self._last.get(subject)
        if last is not None and now - last < REMIND_SECONDS:
            return False
        if len(self._last) >= _MOST_SUBJECTS:
            self._last = {}
        self._last[subject] = now
        return True
