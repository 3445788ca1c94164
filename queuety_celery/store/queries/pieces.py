"""Storing a value that grows at its end, such as a list of messages, without repeating its beginning.

The text is cut at fixed places, so each version has the pieces of the one before it. An index names them.
Pieces and indexes are rows of the blob table, marked by a first character with which no JSON begins.
"""

from collections.abc import Mapping
from hashlib import sha256

from ...values import codec

_PIECE, _INDEX = "+", "="
# Sixteen pieces of one size are stored once more as one of the next, which keeps the index short.
_SIZES = (512 * 1024, 32 * 1024, 2 * 1024)
_MOST_CLOSING_BRACKETS = 4


def extends(text: str, digest: str, size: int) -> bool:
    """Whether the text is the one with that digest and size, with more before its closing brackets."""
    if size < _SIZES[-1] or len(data := codec.to_bytes(text)) <= size:
        return False
    common = size - _MOST_CLOSING_BRACKETS
    beginning = sha256(data[:common])
    for closing in range(1, _MOST_CLOSING_BRACKETS + 1):
        (whole := beginning.copy()).update(data[common : size - closing] + data[-closing:])
        if whole.hexdigest() == digest:
            return True
    return False


def index_digest(digest: str) -> str:
    """It differs from the text's own, since a run may come to store one text in both ways."""
    return codec.hash_of(_INDEX + digest)


def digest_of(stored: str) -> str:
    return index_digest(stored[1:].partition(" ")[0]) if stored.startswith(_INDEX) else codec.hash_of(stored)


def is_piece(stored: str) -> bool:
    return stored.startswith(_PIECE)


def split(digest: str, text: str) -> dict[str, str]:
    """The pieces and the index, by digest."""
    pieces, start = [], 0
    for size in _SIZES:
        while start + size <= len(text):
            pieces.append(_PIECE + text[start : start + size])
            start += size
    digests = list(map(codec.hash_of, pieces))
    index = f"{_INDEX}{digest} {' '.join(digests)}\n{text[start:]}"
    return {**dict(zip(digests, pieces, strict=True)), index_digest(digest): index}


def named_in(stored: str) -> list[str]:
    """The digests of the pieces, if this is an index."""
    return stored.partition("\n")[0].split()[1:] if stored.startswith(_INDEX) else []


def join(index: str, pieces: Mapping[str, str]) -> str:
    return "".join(pieces[digest][1:] for digest in named_in(index)) + index.partition("\n")[2]
