"""A run's headers as one encrypted header, which a relay can publish without a key."""

from base64 import b64decode, b64encode

from ...values import codec
from ...values.formats import Damaged
from ...values.headers import NONE, SEALED
from .encryption import Keys, missing_key

_START, _END = f'{{"{SEALED}":"', '"}'


def is_stale(text: str, keys: Keys) -> bool:
    """The start of the text is enough."""
    return text != NONE and not text.startswith(f"{_START}{keys.names[0]}:")


def seal(text: str, keys: Keys) -> str:
    """Under the first key, also if it was under another."""
    if not is_stale(text, keys):
        return text
    token = b64encode(keys.encrypt(codec.to_bytes(opened(text, keys)))).decode()
    return f"{_START}{keys.names[0]}:{token}{_END}"


def opened(text: str, keys: Keys | None) -> str:
    if not text.startswith(_START):
        return text
    try:
        stored = b64decode(text.removesuffix(_END).rpartition(":")[2])
    except ValueError:
        raise Damaged("its sealed headers are not Base64") from None
    if keys is None:
        raise missing_key(stored, has_others=False)
    return codec.from_bytes(keys.decrypt(stored))
