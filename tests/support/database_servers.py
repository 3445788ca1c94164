import fcntl
import getpass
import hashlib
import itertools
import shutil
from pathlib import Path

import pymysql

from tests.support.process import Process
from tests.support.programs import CACHE, find_mysqld, find_program
from tests.support.server import HOST, Server


class DatabaseServer(Server):
    ready_message = "ready for connections"

    def __init__(self, directory, durable=False):
        super().__init__(directory, durable)
        self.user = getpass.getuser()
        self._database_numbers = itertools.count()

    def create_database(self):
        """Return the URL of a new, empty database with the server's default character set."""
        name = f"site_{next(self._database_numbers)}"
        with pymysql.connect(host=HOST, port=self.port, user="root") as connection:
            connection.cursor().execute(f"CREATE DATABASE {name}")
        return f"mysql+pymysql://root@{HOST}:{self.port}/{name}"

    def initialise(self):
        """Copy an empty data folder, which takes seconds to make and is made once per build of the server."""
        program = Path(self.command()[0]).resolve()
        build = hashlib.sha256(f"{program} {program.stat().st_mtime} {self._installer()}".encode())
        empty = CACHE / "queuety_celery" / f"empty-{self.name}-{build.hexdigest()[:12]}"
        empty.parent.mkdir(parents=True, exist_ok=True)
        with empty.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not empty.exists():
                installer, *options = self._installer()
                process = Process([installer, *self._storage_options(), *options], self.log_path)
                process.wait_until(lambda: process.exit_code == 0, timeout=120)
                # Renamed last, so that an interrupted run leaves no half of a folder under this name.
                shutil.rmtree(unfinished := empty.with_suffix(".new"), ignore_errors=True)
                shutil.move(self.directory / "data", unfinished)
                unfinished.rename(empty)
        shutil.copytree(empty, self.directory / "data")

    def _installer(self):
        raise NotImplementedError

    def _storage_options(self):
        # A private tmpdir, because servers that share one delete each other's temporary tables.
        return ["--no-defaults", f"--datadir={self.directory / 'data'}", f"--tmpdir={self.directory}"]

    def _serving_options(self):
        return [
            *self._storage_options(),
            f"--user={self.user}",
            f"--bind-address={HOST}",
            f"--port={self.port}",
            # Relative to the data folder: an absolute path can pass the length limit for sockets.
            "--socket=server.sock",
            "--pid-file=server.pid",
            "--max-connections=500",
            "--performance-schema=OFF",
            f"--innodb-flush-log-at-trx-commit={1 if self.durable else 2}",
            f"--innodb-doublewrite={'ON' if self.durable else 'OFF'}",
        ]


class MariaDBServer(DatabaseServer):
    name = "mariadb"

    def _installer(self):
        installer = find_program("mariadb-install-db", "mariadb-server")
        return [installer, "--auth-root-authentication-method=normal", "--skip-test-db"]

    def command(self):
        return [find_program("mariadbd", "mariadb-server"), *self._serving_options()]


class MySQLServer(DatabaseServer):
    name = "mysql"

    def _installer(self):
        options = ["--initialize-insecure", f"--user={getpass.getuser()}", "--innodb-flush-method=nosync"]
        return [find_mysqld(), *options]

    def command(self):
        fast = [] if self.durable else ["--skip-log-bin", "--innodb-flush-method=nosync"]
        return [find_mysqld(), *self._serving_options(), "--mysqlx=OFF", *fast]
