import itertools
import os
import secrets
import shutil
import socket
import subprocess

from tests.support.process import Process
from tests.support.programs import MissingServer, find_program
from tests.support.server import HOST, Server, free_port

# The rabbitmq-server on Debian's PATH is a wrapper that switches to the system's user and folders.
DEBIAN_SCRIPTS = "/usr/lib/rabbitmq/bin"


class RabbitMQServer(Server):
    """A node with its own name, cookie, folders and port mapper. Each "database" is a virtual host."""

    name = "rabbitmq"
    ready_message = "Server startup complete"

    def __init__(self, directory, durable=False):
        super().__init__(directory, durable)
        self._epmd_port = free_port()
        self._distribution_port = free_port()
        self._cookie = secrets.token_hex(16)
        self._vhost_numbers = itertools.count()
        self._epmd = self._first = None
        self.node_name = f"queuety{self.port}@localhost"

    def join(self, first):
        """Before its start. It then shares the first node's cookie and port mapper, and joins its cluster."""
        self._first, self._cookie, self._epmd_port = first, first._cookie, first._epmd_port

    def initialise(self):
        peer = f"cluster_formation.classic_config.nodes.1 = {self._first.node_name}\n" if self._first else ""
        (self.directory / "rabbitmq.conf").write_text(f"listeners.tcp.1 = {HOST}:{self.port}\n{peer}")
        (self.directory / "enabled_plugins").write_text("[].\n")
        (self.directory / "rabbitmq-env.conf").touch()
        cookie = self.directory / ".erlang.cookie"
        cookie.touch(mode=0o600)
        cookie.write_text(self._cookie)

    def command(self):
        script = shutil.which("rabbitmq-server", path=DEBIAN_SCRIPTS)
        if script is None:
            raise MissingServer("RabbitMQ is not installed: apt-get install rabbitmq-server")
        variables = [f"{name}={value}" for name, value in self._environment().items()]
        return ["env", "-i", *variables, script]

    def start(self):
        self.command()  # a missing server is reported before anything starts
        if not self._first and (self._epmd is None or not self._epmd.alive):
            # Left to Erlang, the port mapper would be a daemon that outlives the tests.
            command = [find_program("epmd", "rabbitmq-server"), "-address", HOST, "-port", self._epmd_port]
            self._epmd = Process(command, self.directory / "epmd.log")
            self._epmd.wait_until(self._epmd_listens)
        try:
            return super().start()
        except BaseException:
            self.kill()
            raise

    def kill(self):
        super().kill()
        if self._epmd:
            self._epmd.kill()

    def create_database(self):
        """Return the URL of a virtual host that nobody has used."""
        vhost = f"site_{next(self._vhost_numbers)}"
        self.evaluate(
            f'V = <<"{vhost}">>, All = <<".*">>, ok = rabbit_vhost:add(V, <<"tests">>), '
            'ok = rabbit_auth_backend_internal:set_permissions(<<"guest">>, V, All, All, All, <<"tests">>)'
        )
        return f"amqp://guest:guest@{HOST}:{self.port}/{vhost}"

    def messages_held(self, broker_url, queue="celery"):
        """Those that wait in a classic queue, and those that a worker has not acknowledged."""
        vhost = broker_url.rpartition("/")[2]
        return int(
            self.evaluate(
                f'{{ok, Q}} = rabbit_amqqueue:lookup(rabbit_misc:r(<<"{vhost}">>, queue, <<"{queue}">>)), '
                "[{messages, N}] = rabbit_amqqueue:info(Q, [messages]), N"
            )
        )

    def evaluate(self, expressions):
        """Run Erlang in the node, as ``rabbitmqctl eval`` does, without its second of start-up."""
        address = f"{HOST}:{self._distribution_port}"
        caller = f"tests{secrets.token_hex(4)}"
        program = find_program("erl_call", "erlang-base")
        result = subprocess.run(
            [program, "-address", address, "-c", self._cookie, "-h", caller, "-e"],
            input=f"{expressions}.\n",
            env=self._environment(),
            capture_output=True,
            text=True,
            timeout=60,
            check=False,
        )
        answer = result.stdout.strip()
        if not answer.startswith("{ok,"):
            raise RuntimeError(f"RabbitMQ refused {expressions}: {answer} {result.stderr}")
        return answer.removeprefix("{ok,").removesuffix("}").strip()

    def _epmd_listens(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self._epmd_port)) == 0

    def _environment(self):
        folder = self.directory
        return {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "LANG": "C.UTF-8",
            "ERL_EPMD_PORT": str(self._epmd_port),
            "ERL_FLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
            # Makes the script exec Erlang, which then dies with the tests.
            "RUNNING_UNDER_SYSTEMD": "true",
            "RABBITMQ_NODENAME": self.node_name,
            "RABBITMQ_DIST_PORT": str(self._distribution_port),
            "RABBITMQ_CONF_ENV_FILE": str(folder / "rabbitmq-env.conf"),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_CONFIG_FILES": str(folder / "conf.d"),
            "RABBITMQ_ADVANCED_CONFIG_FILE": str(folder / "advanced.config"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "enabled_plugins"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "logs"),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SCHEDULER_BIND_TYPE": "u",
        }
