"""The long values that a worker has used lately, so that a step does not read what has not changed.

They are named by their hash, so what is kept here is never out of date.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress

from ..values import codec

_MOST_CHARACTERS = 16 * 1024 * 1024


class LongTexts:
    """It has no lock, which a fork could inherit. Threads that race can cost a read, and nothing else."""

    def __init__(self) -> None:
        self._oldest_first: OrderedDict[str, str] = OrderedDict()
        self._characters = 0

    def find(self, digests: Iterable[str]) -> dict[str, str]:
        """Those of the texts that it has."""
        found = {}
        for digest in digests:
            with suppress(KeyError):
                self._oldest_first.move_to_end(digest)
                found[digest] = self._oldest_first[digest]
        return found

    def add_if_whole(self, by_digest: Mapping[str, str]) -> None:
        """For texts that were read. A damaged one must be read again once it has been mended."""
        self.add({key: text for key, text in by_digest.items() if codec.hash_of(text) == key})

    def add(self, by_digest: Mapping[str, str]) -> None:
        self._oldest_first.update(by_digest)
        self._characters += sum(map(len, by_digest.values()))
        if self._characters > _MOST_CHARACTERS:
            kept = sum(map(len, list(self._oldest_first.values())))
            with suppress(KeyError):
                while kept > _MOST_CHARACTERS * 3 // 4:
                    kept -= len(self._oldest_first.popitem(last=False)[1])
            self._characters = kept
