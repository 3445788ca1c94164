"""A recording is a folder, named after a released commit, of what that commit wrote. All of it is text.

Large files are compressed: read them with ``zcat``.
Its folder ``encrypted`` holds a second database, which was written under ``KEYS``.
"""

import base64
import gzip
import json
from hashlib import sha256
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import redis
import sqlalchemy

FOLDER = Path(__file__).parent
COMMITS = sorted(path.parent.name for path in FOLDER.glob("*/rows.jsonl*"))
PARTS = sorted(path.parent.relative_to(FOLDER).as_posix() for path in FOLDER.glob("**/rows.jsonl*"))
KEYS = [
    base64.urlsafe_b64encode(f"{which} key, for tests only".encode().ljust(32)).decode() for which in "AB"
]
_MOST_PLAIN_BYTES = 50_000


class Recording:
    def __init__(self, part):
        """``part`` is a commit, with or without ``/encrypted``."""
        self.folder = FOLDER / part
        self.is_encrypted = self.folder.name == "encrypted"
        self.settings = {"queuety_encryption_keys": KEYS} if self.is_encrypted else {}
        self._schemas = self.folder.parent if self.is_encrypted else self.folder

    def read(self, name):
        (path,) = self.folder.glob(f"{name}.jsonl*")
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return [json.loads(line) for line in data.splitlines()]

    def write(self, name, values):
        lines = "".join(json.dumps(value, separators=(",", ":")) + "\n" for value in values)
        for earlier in self.folder.glob(f"{name}.jsonl*"):
            earlier.unlink()
        if len(lines) > _MOST_PLAIN_BYTES:
            (self.folder / f"{name}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
        else:
            (self.folder / f"{name}.jsonl").write_text(lines)

    def save_schema(self, dialect, statements):
        lines = "".join(f"{statement};\n\n" for statement in statements).rstrip().splitlines()
        (self._schemas / f"schema.{dialect}.sql").write_text("".join(f"{line.rstrip()}\n" for line in lines))

    def save(self, site):
        with site.engine.connect() as db:
            self.write(
                "rows",
                (
                    [table, {column: _as_text(value) for column, value in row.items()}]
                    for table in sorted(sqlalchemy.inspect(db).get_table_names())
                    for row in db.exec_driver_sql(f"SELECT * FROM {table}").mappings()
                ),
            )
        for name, client in _redis_databases(site).items():
            self.write(name, _redis_commands(client))

    def load(self, site):
        """Fill an empty site, with plain SQL and Redis commands."""
        with site.engine.begin() as db:
            for statement in (self._schemas / f"schema.{db.dialect.name}.sql").read_text().split(";")[:-1]:
                db.exec_driver_sql(statement)
            for table, entries in groupby(self.read("rows"), key=itemgetter(0)):
                rows = [{column: _as_stored(value) for column, value in row.items()} for _, row in entries]
                db.execute(sqlalchemy.table(table, *map(sqlalchemy.column, rows[0])).insert(), rows)
        identity = self._identity_in(site)
        for name, client in _redis_databases(site).items():
            for command in self.read(name):
                if identity and name == "broker" and command[0] == "RPUSH":
                    command[2] = _readdressed(command[2], identity)
                client.execute_command(*command)

    def _identity_in(self, site):
        """What the release's messages would call the site's database. The first release's name none.

        It depends on the database's name, and a worker turns away the messages of another database.
        """
        name = "" if site.engine.dialect.name == "sqlite" else site.engine.url.database
        found = [(row["token"], name) for table, row in self.read("rows") if table == "queuety_identity"]
        return sha256(repr(found).encode()).hexdigest()[:16] if found else None


def _readdressed(text, identity):
    """The body names the database too, in the join of a chord."""
    message = json.loads(text)
    if not (recorded := message["headers"].get("queuety_database")):
        return text
    body = base64.b64decode(message["body"]).replace(recorded.encode(), identity.encode())
    message["headers"]["queuety_database"], message["body"] = identity, base64.b64encode(body).decode()
    return json.dumps(message)


def _as_text(value):
    if not isinstance(value, bytes):
        return value
    try:
        return {"utf8": value.decode()}
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


def _as_stored(value):
    if not isinstance(value, dict):
        return value
    return value["utf8"].encode() if "utf8" in value else base64.b64decode(value["base64"])


def _redis_databases(site):
    urls = {"broker": site.broker_url, "result_backend": site.settings["result_backend"]}
    return {name: redis.Redis.from_url(url, decode_responses=True) for name, url in urls.items()}


def _redis_commands(client):
    """Commands that write the same data again, less the bindings and the lock that workers make anew."""
    for key in sorted(client.keys()):
        if key.startswith("_kombu.binding") or key == "unacked_mutex":
            continue
        match client.type(key):
            case "string":
                yield ["SET", key, client.get(key)]
            case "list":
                yield from (["RPUSH", key, item] for item in client.lrange(key, 0, -1))
            case "set":
                yield ["SADD", key, *sorted(client.smembers(key))]
            case "hash":
                yield from (["HSET", key, *pair] for pair in client.hgetall(key).items())
            case "zset":
                scored = client.zrange(key, 0, -1, withscores=True)
                yield from (["ZADD", key, score, member] for member, score in scored)
            case other:
                raise ValueError(f"{key} is a {other}, which a recording cannot hold yet.")
