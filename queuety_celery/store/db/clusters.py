"""What a connection to a member of a cluster needs before it may be used. A single server needs nothing.

The engine's locks are local to one server, and its decisions need every earlier commit.
"""

import math
import time
from typing import Any, Protocol

from sqlalchemy import Connection, column, select, table

from ...errors import DatabaseUnavailable, SetupError
from ...values.clock import SECOND
from .dialects import Now
from .server import variables

_identity: Any = table("queuety_identity", column("writer"), column("writer_at"))
_RENEW_AFTER, _GOOD_FOR, _TAKE_OVER_AFTER = SECOND // 2, 3 * SECOND // 2, 3 * SECOND


class Cluster(Protocol):
    def admit(self, db: Connection, *, is_ours: bool) -> None:
        """Raises if the connection must not be used now.

        One that is not ours is in a caller's transaction.
        """


def of_server(db: Connection) -> Cluster | None:
    if db.dialect.name == "sqlite":
        return None
    group = [f"group_replication_{name}" for name in ("group_name", "single_primary_mode", "consistency")]
    found = variables(db, "wsrep_on", "wsrep_provider", *group)
    if found.get("wsrep_on") == "ON" and found.get("wsrep_provider", "none") != "none":
        return Galera()
    name, has_one_primary, consistency = map(found.get, group)
    if name and has_one_primary == "OFF":
        raise SetupError(
            "The database is a group in which every member takes writes, and row locks do not reach from one "
            "to another. Set group_replication_single_primary_mode to ON."
        )
    return EventualGroup() if name and consistency == "EVENTUAL" else None


class EventualGroup:
    """Its new primary would answer before it has applied the old one's commits.

    That is MySQL 8.0's default.
    """

    def admit(self, db: Connection, *, is_ours: bool) -> None:
        if is_ours and not db.connection.info.get("queuety_waits"):
            db.exec_driver_sql("SET SESSION group_replication_consistency = 'BEFORE_ON_PRIMARY_FAILOVER'")
            db.commit()
            db.connection.info["queuety_waits"] = True


class Galera:
    """Every node takes writes, so one row names the node that workflows use, for as long as they use it.

    Certification lets only one node take that row over. Galera commits in order, so that node has then
    applied all that came before.
    """

    def __init__(self) -> None:
        self._good_until: dict[str, float] = {}
        """By node, on ``time.monotonic``."""

    def admit(self, db: Connection, *, is_ours: bool) -> None:
        info, asked_at = db.connection.info, time.monotonic()
        if not (node := info.get("queuety_node")):
            node = info["queuety_node"] = db.exec_driver_sql("SHOW STATUS LIKE 'wsrep_gcomm_uuid'").one()[1]
        if asked_at >= self._good_until.get(node, -math.inf):
            if not is_ours:
                raise _other_node()
            self._good_until[node] = asked_at + (_GOOD_FOR - self._age_of_role(db, node)) / SECOND
        if is_ours:
            db.commit()

    def _age_of_role(self, db: Connection, node: str) -> int:
        c = _identity.c
        writer, since, now = db.execute(select(c.writer, c.writer_at, Now())).one()
        age = int(now - (since or 0))
        if writer == node and age < _RENEW_AFTER:
            return max(age, 0)
        is_free = (c.writer == node) | c.writer.is_(None) | (c.writer_at < now - _TAKE_OVER_AFTER)
        is_taken = db.execute(_identity.update().where(is_free).values(writer=node, writer_at=Now())).rowcount
        db.commit()
        if not is_taken:
            raise _other_node()
        return 0


def _other_node() -> DatabaseUnavailable:
    return DatabaseUnavailable(
        "Workflows are using another node of this Galera cluster, and row locks do not reach from one node "
        "to "
        "another. After a failover this passes within 3 s. Otherwise have the proxy send all connections to "
        "one node: in HAProxy, mark every server but one as backup."
    )
