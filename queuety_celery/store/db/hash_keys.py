"""The secret under which the keys of limits are hashed. It stays when the encryption keys are rotated."""

from sqlalchemy import Connection, column, select, table

from .dialects import BYTES, Now, insert_if_absent
from .encryption import Keys

_TABLE = table("queuety_hash_keys", column("key_name"), column("secret", BYTES), column("since"))
_c = _TABLE.c


def adopt(db: Connection, keys: Keys) -> None:
    """Take the oldest secret that one of the keys opens, and store it under the others too."""
    rows = db.execute(select(_TABLE).where(_c.key_name.in_(keys.names)).order_by(_c.since)).all()
    if rows:
        keys.lasting_hash_key = keys.decrypt(rows[0].secret)
    since = rows[0].since if rows else db.scalar(select(Now()))
    for number, name in enumerate(keys.names):
        if not any((row.key_name, row.since) == (name, since) for row in rows):
            secret = keys.encrypt(keys.lasting_hash_key, number)
            db.execute(_TABLE.delete().where(_c.key_name == name, _c.since > since))
            db.execute(insert_if_absent(_TABLE).values(key_name=name, secret=secret, since=since))
