"""The database's administrator, who connects past the proxy and whom no fault restricts."""

from contextlib import suppress

import sqlalchemy
from sqlalchemy.exc import DBAPIError

from tests.support.server import HOST

# Not root, because read_only does not bind root.
_USER = "application"
_ROW_PRIVILEGES = "SELECT, INSERT, UPDATE, DELETE"


class Administrator:
    def __init__(self, server):
        self._server = server

    def create_user(self, database):
        self.url = url = f"mysql+pymysql://root@{HOST}:{self._server.port}/{database}?ssl_disabled=true"
        self._database, self.engine = database, sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
        self.execute(f"CREATE USER {_USER}")
        self.grant("ALL", "*")
        return _USER

    def grant_table_by_table(self):
        """Only the loss of a table's privilege reaches connections that are already open."""
        for (table,) in self.execute("SHOW TABLES"):
            self.grant(_ROW_PRIVILEGES, table)
        self.revoke("ALL", "*")

    def grant(self, privileges, table):
        self.execute(f"GRANT {privileges} ON {self._database}.{table} TO {_USER}")

    def revoke(self, privileges, table):
        self.execute(f"REVOKE {privileges} ON {self._database}.{table} FROM {_USER}")

    def close_connections(self):
        with self.engine.connect() as db:
            theirs = f"SELECT id FROM information_schema.processlist WHERE user = '{_USER}'"
            for (number,) in db.exec_driver_sql(theirs).all():
                with suppress(DBAPIError):  # it has just ended
                    db.exec_driver_sql(f"KILL {number}")

    def number(self, query):
        """0 if there is none, or if the database is down."""
        with suppress(DBAPIError):
            return self.execute(query)[0][0] or 0
        return 0

    def execute(self, statement):
        with self.engine.begin() as db:
            result = db.exec_driver_sql(statement)
            return result.all() if result.returns_rows else None
