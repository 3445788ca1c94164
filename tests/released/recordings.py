"""A recording is a folder, named after a released commit, of what that commit wrote. All of it is text."""

import base64
import json
from pathlib import Path

import redis
import sqlalchemy

FOLDER = Path(__file__).parent
COMMITS = sorted(path.parent.name for path in FOLDER.glob("*/rows.jsonl"))


class Recording:
    def __init__(self, commit):
        self.folder = FOLDER / commit

    def read(self, name):
        return [json.loads(line) for line in (self.folder / f"{name}.jsonl").read_text().splitlines()]

    def write(self, name, values):
        (self.folder / f"{name}.jsonl").write_text("".join(json.dumps(value) + "\n" for value in values))

    def save_schema(self, dialect, statements):
        lines = "".join(f"{statement};\n\n" for statement in statements).rstrip().splitlines()
        (self.folder / f"schema.{dialect}.sql").write_text("".join(f"{line.rstrip()}\n" for line in lines))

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
            for statement in (self.folder / f"schema.{db.dialect.name}.sql").read_text().split(";")[:-1]:
                db.exec_driver_sql(statement)
            for table, row in self.read("rows"):
                target = sqlalchemy.table(table, *map(sqlalchemy.column, row))
                db.execute(target.insert(), {column: _as_stored(value) for column, value in row.items()})
        for name, client in _redis_databases(site).items():
            for command in self.read(name):
                client.execute_command(*command)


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
