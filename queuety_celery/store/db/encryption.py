"""Encrypting users' values as they are written to their columns.

A stored value is a byte that no text starts with, four bytes that name its key, and a Fernet token without
its Base64. Whatever lacks that first byte is plain. A name that queries compare has AES-SIV in place of the
token, which gives equal names equal bytes.
"""

import hmac
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Sequence
from contextvars import ContextVar
from hashlib import sha256

from ...errors import SetupError
from ...values.formats import Damaged, MissingKey

MARK = b"\xff"
PREFIX_BYTES = 5
_FERNET, _SIV = b"\x80", b"\x81"


class Keys:
    """The first encrypts, and any decrypts."""

    def __init__(self, keys: Sequence[str | bytes]) -> None:
        try:
            from cryptography import exceptions, fernet
            from cryptography.hazmat.primitives.ciphers.aead import AESSIV
        except ImportError:
            message = "queuety_encryption_keys needs cryptography: pip install 'queuety_celery[encryption]'"
            raise SetupError(message) from None
        self._altered = (fernet.InvalidToken, exceptions.InvalidTag)
        self._fernets, secrets = [], []
        for number, key in enumerate(keys, 1):
            try:
                self._fernets.append(fernet.Fernet(key))
            except ValueError:
                raise SetupError(
                    f"Key {number} of queuety_encryption_keys is no Fernet key. "
                    "Make one with cryptography.fernet.Fernet.generate_key()."
                ) from None
            secrets.append(urlsafe_b64decode(key))
        self._all = fernet.MultiFernet(self._fernets)
        self.prefixes = [MARK + hmac.digest(one, b"name", sha256)[: PREFIX_BYTES - 1] for one in secrets]
        self.names = [name_of_key(prefix) for prefix in self.prefixes]
        self._sivs = [AESSIV(hmac.digest(one, b"names", sha256)) for one in secrets]
        self._hash_keys = [hmac.digest(one, b"hashes", sha256) for one in secrets]
        self.lasting_hash_key = self._hash_keys[-1]
        """Replaced by the database's own, if that has one, so that it outlasts these keys."""
        self.lasting_since: int | None = None

    def encrypt(self, data: bytes, key_number: int = 0) -> bytes:
        return self.prefixes[key_number] + urlsafe_b64decode(self._fernets[key_number].encrypt(data))

    def encrypt_comparably(self, data: bytes) -> list[bytes]:
        """Under each key."""
        pairs = zip(self.prefixes, self._sivs, strict=True)
        return [prefix + _SIV + siv.encrypt(data, None) for prefix, siv in pairs]

    def decrypt(self, stored: bytes) -> bytes:
        if stored[:PREFIX_BYTES] not in self.prefixes:
            raise missing_key(stored, has_others=True)
        try:
            if stored[PREFIX_BYTES:].startswith(_SIV):
                siv = self._sivs[self.prefixes.index(stored[:PREFIX_BYTES])]
                return siv.decrypt(stored[PREFIX_BYTES + 1 :], None)
            return self._all.decrypt(urlsafe_b64encode(stored[PREFIX_BYTES:]))
        except self._altered:
            raise Damaged("an encrypted value has been altered") from None

    def conceal(self, digest: str) -> str:
        """Anybody could check a guess against a plain hash."""
        return _keyed(self.lasting_hash_key, digest)

    def conceal_under_each(self, digest: str) -> list[str]:
        return [_keyed(key, digest) for key in self._hash_keys]


def _keyed(key: bytes, digest: str) -> str:
    return hmac.digest(key, digest.encode(), sha256).hex()[: len(digest)]


in_use: ContextVar[Keys | None] = ContextVar("queuety_keys", default=None)
"""Those of the database that is being worked on. A column's type has no other way to know."""


def name_of_key(stored: bytes) -> str:
    return stored[1:PREFIX_BYTES].hex()


def missing_key(stored: bytes, *, has_others: bool) -> MissingKey:
    ours = "lacks it" if has_others else "is not set"
    error = MissingKey(
        f"A value is encrypted under the key {name_of_key(stored)}, and queuety_encryption_keys {ours} "
        "in this process. Add that key to the setting."
    )
    error.key_name = name_of_key(stored)
    return error


def encrypt(data: bytes) -> bytes:
    keys = in_use.get()
    return data if keys is None else keys.encrypt(data)


def decrypt(stored: bytes) -> bytes:
    if not stored.startswith(MARK) or stored[PREFIX_BYTES : PREFIX_BYTES + 1] not in (_FERNET, _SIV):
        return stored  # plain, or damaged
    if (keys := in_use.get()) is None:
        raise missing_key(stored, has_others=False)
    return keys.decrypt(stored)
