import itertools
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support.database_servers import MariaDBServer, MySQLServer
from tests.support.rabbitmq_server import RabbitMQServer
from tests.support.redis_server import RedisServer
from tests.support.site import Site

DATABASES = ("sqlite", "mariadb", "mysql")
SERVER_CLASSES = {server.name: server for server in (MariaDBServer, MySQLServer, RabbitMQServer, RedisServer)}


class Lab:
    """Makes servers and sites in a temporary folder, and removes them all on exit.

    A lab with a ``parent`` borrows the parent's shared servers.
    """

    def __init__(self, parent=None):
        self.directory = Path(tempfile.mkdtemp(prefix="queuety-"))
        self._parent = parent
        self._shared_servers = {}
        self._numbers = itertools.count()
        self._cleanup = ExitStack()
        self._cleanup.callback(shutil.rmtree, self.directory, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def server(self, name, durable=False, options=()):
        """Start a "mariadb", "mysql", "rabbitmq" or "redis" server that the caller is free to kill."""
        server = SERVER_CLASSES[name](self._new_directory(name), durable)
        server.options += options
        return self._cleanup.enter_context(server)

    def shared_server(self, name):
        if self._parent:
            return self._parent.shared_server(name)
        if name not in self._shared_servers:
            self._shared_servers[name] = self.server(name)
        return self._shared_servers[name]

    def site(self, database="sqlite", broker=None, settings=None, migrate=True, url=None):
        """Make a site with no process running. ``database`` is a name, or a server of the caller's.

        The result backend is Redis, also when ``broker`` is a RabbitMQ server. ``url`` names a database that
        exists already.
        """
        directory = self._new_directory("site")
        broker = broker or self.shared_server("redis")
        if url:
            database_url = url
        elif database == "sqlite":
            database_url = f"sqlite:///{directory / 'site.db'}"
        else:
            server = self.shared_server(database) if isinstance(database, str) else database
            database_url = server.create_database()
        backend = broker if isinstance(broker, RedisServer) else self.shared_server("redis")
        site = Site(directory, database_url, broker.create_database(), backend.create_database(), settings)
        self._cleanup.callback(site.close)
        if migrate:
            site.queuety.migrate()
        return site

    def log_paths(self):
        return sorted(self.directory.glob("*/*.log"))

    def keep_logs(self):
        """Copies them to a folder that outlasts the lab."""
        kept = Path(tempfile.mkdtemp(prefix="queuety-logs-"))
        for path in self.log_paths():
            shutil.copy(path, kept / f"{path.parent.name}-{path.name}")
        return kept

    def _new_directory(self, role):
        return self.directory / f"{role}{next(self._numbers)}"
