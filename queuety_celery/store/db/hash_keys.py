"""The secret under which keys and search values are hashed. It stays when encryption keys are rotated."""

from sqlalchemy import Connection, column, func, select, table

from ...errors import SetupError
from .dialects import BYTES, Now, insert_if_absent
from .encryption import Keys, in_use

_TABLE = table("queuety_hash_keys", column("key_name"), column("secret", BYTES), column("since"))
_c = _TABLE.c
OLDEST = select(func.min(_c.since))


def adopt(db: Connection, keys: Keys) -> None:
    """Take the oldest secret that one of the keys opens, and store it under the others too."""
    ours = select(_TABLE).where(_c.key_name.in_(keys.names)).order_by(_c.since)
    rows = db.execute(ours).all()
    if rows:
        keys.lasting_hash_key = keys.decrypt(rows[0].secret)
    since = rows[0].since if rows else db.scalar(select(Now()))
    for number, name in enumerate(keys.names):
        if not any((row.key_name, row.since) == (name, since) for row in rows):
            secret = keys.encrypt(keys.lasting_hash_key, number)
            db.execute(_TABLE.delete().where(_c.key_name == name, _c.since > since))
            db.execute(insert_if_absent(_TABLE).values(key_name=name, secret=secret, since=since))
    first = db.execute(ours).first() if not rows else rows[0]  # another process may have come first
    assert first is not None
    keys.lasting_hash_key, keys.lasting_since = keys.decrypt(first.secret), first.since


def oldest(db: Connection) -> int | None:
    found: int | None = db.scalar(OLDEST)
    return found


def require_ours(oldest_since: int | None) -> None:
    """Without the secret, this process would not know an idempotency key again, and would repeat its run."""
    keys = in_use.get()
    if oldest_since is not None and (keys is None or (keys.lasting_since or 0) > oldest_since):
        raise SetupError(
            "Idempotency keys in this database are hashed under an encryption key that this process lacks. "
            "Add that key to queuety_encryption_keys. If it is lost for good, delete its row from "
            "queuety_hash_keys and restart, which forgets the idempotency keys used so far."
        )
