"""Three database servers as one cluster, behind HAProxy."""

import os
import re
import subprocess
import time
import uuid
from contextlib import suppress

import pymysql

from tests.support.database_servers import MariaDBServer, MySQLServer
from tests.support.programs import find_program
from tests.support.server import HOST, Server, free_port
from tests.support.site import PROJECT_ROOT
from tests.support.waiting import wait_for

CONFIGURATIONS = PROJECT_ROOT / "examples" / "cluster"
SIZE = 3


def ask(port, *statements, seconds=60):
    """The rows of the last, as root."""
    options = {"connect_timeout": seconds, "read_timeout": seconds, "autocommit": True, "ssl_disabled": True}
    with pymysql.connect(host=HOST, port=port, user="root", **options) as connection:
        cursor = connection.cursor()
        for statement in statements:
            cursor.execute(statement)
        return cursor.fetchall()


def answer_or_none(port, statement):
    with suppress(pymysql.Error):
        return (ask(port, statement, seconds=0.5) or [[None]])[0][-1]
    return None


def options_in(name):
    """Those of one of the configuration files that the manual gives."""
    return [
        f"--{line.replace(' = ', '=')}"
        for line in (CONFIGURATIONS / name).read_text().splitlines()
        if " = " in line
    ]


class HAProxy(Server):
    name = "haproxy"
    ready_message = ""

    def __init__(self, directory, text):
        super().__init__(directory)
        (directory / "haproxy.cfg").write_text(text.replace("bind :3306", f"bind {HOST}:{self.port}"))

    def command(self):
        return [find_program("haproxy", "haproxy"), "-db", "-f", "haproxy.cfg"]

    @classmethod
    def before(cls, directory, ports):
        """It spreads connections over those of these ports that accept one."""
        lines = [
            "bind :3306",
            "timeout connect 2s",
            "timeout client 1h",
            "timeout server 1h",
            "option redispatch 1",
        ]
        lines += [f"server s{port} {HOST}:{port}" for port in ports]
        return cls(directory, "listen plain\n" + "".join(f"  {line}\n" for line in lines))


class DatabaseCluster:
    def __init__(self, directory, stack):
        self.nodes = [self.kind(directory / f"{self.name}{number}", durable=True) for number in range(SIZE)]
        self._peers = [f"{HOST}:{free_port()}" for _ in self.nodes]
        for node in self.nodes:
            stack.callback(node.kill)
        self.form()
        ask(
            self.nodes[0].port,
            "CREATE USER haproxy",
            *self.grants,
            "CREATE TABLE mysql.probe (id INT PRIMARY KEY, n INT) ENGINE=InnoDB",
            "INSERT INTO mysql.probe VALUES (1, 0)",
        )
        text = (
            (CONFIGURATIONS / "haproxy.cfg")
            .read_text()
            .replace("/usr/local/bin/takes-writes", str(CONFIGURATIONS / self.check))
        )
        for number, node in enumerate(self.nodes, 1):
            text = text.replace(f"db{number}:3306", f"{HOST}:{node.port}")
        self.proxy = stack.enter_context(HAProxy(directory / "haproxy", text))
        self.port = self.proxy.port
        wait_for(self.primary)

    def primary(self):
        """The node to which HAProxy leads, if any."""
        port = answer_or_none(self.port, "SELECT @@port")
        return next((node for node in self.nodes if node.port == port), None)

    def wait_for_writes(self, old):
        """When a node other than the old primary first took a write, on the clock of ``time.time``."""

        def write():
            for node in set(self.nodes) - {old}:
                with suppress(pymysql.Error):
                    began = time.time()
                    ask(node.port, "UPDATE mysql.probe SET n = n + 1", seconds=0.5)
                    return began
            return None

        return wait_for(write, 120, interval=0.1)

    def wait_until_whole(self):
        def is_whole():
            have_joined = [self.rejoin(node) for node in self.nodes]  # each, since one may wait for another
            return all(have_joined) and self.primary()

        wait_for(is_whole, 180, "all nodes", 0.5)


class GroupReplication(DatabaseCluster):
    name, kind, check = "group", MySQLServer, "group-takes-writes"
    grants = ("GRANT SELECT ON performance_schema.replication_group_members TO haproxy",)
    _STATE = (
        "SELECT member_state FROM performance_schema.replication_group_members WHERE member_port = @@port"
    )

    def form(self):
        group = uuid.uuid4()
        for number, node in enumerate(self.nodes):
            node.initialise()
            node.initialise = lambda: None
            (node.directory / "data" / "auto.cnf").unlink()
            node.options += [
                *options_in("group-replication.cnf"),
                *("--performance-schema=ON", f"--server-id={number + 1}", f"--report-host={HOST}"),
                f"--group-replication-group-name={group}",
                f"--group-replication-local-address={self._peers[number]}",
                f"--group-replication-group-seeds={','.join(self._peers)}",
                "--group-replication-start-on-boot=OFF",
                # As MySQL 8.0 has it, so that the sessions of workflows have to see to it themselves.
                "--group-replication-consistency=EVENTUAL",
            ]
            node.start()
        bootstrap = "SET GLOBAL group_replication_bootstrap_group = "
        ask(self.nodes[0].port, f"{bootstrap}ON", "START GROUP_REPLICATION USER = 'root'", f"{bootstrap}OFF")
        wait_for(lambda: all(map(self.rejoin, self.nodes)), 120, "the group", 0.5)

    def rejoin(self, node):
        if not node.process.alive:
            node.start()
        if (state := answer_or_none(node.port, self._STATE)) in (None, "OFFLINE", "ERROR"):
            with suppress(pymysql.Error):
                ask(node.port, "STOP GROUP_REPLICATION", "START GROUP_REPLICATION USER = 'root'")
        members = (
            "SELECT COUNT(*) FROM performance_schema.replication_group_members WHERE member_state = 'ONLINE'"
        )
        return (
            state == "ONLINE"
            and answer_or_none(node.port, members) is not None
            and self._all_know(node, members)
        )

    def _all_know(self, node, members):
        """A member that was frozen believes at first that it is still in the group."""
        counts = {
            answer_or_none(one.port, members)
            for one in self.nodes
            if answer_or_none(one.port, self._STATE) == "ONLINE"
        }
        return len(counts) == 1

    def switch_over(self, old):
        successor = ask(self.nodes[(self.nodes.index(old) + 1) % SIZE].port, "SELECT @@server_uuid")[0][0]
        ask(old.port, f"SELECT group_replication_set_as_primary('{successor}', 5)")

    def hold_back_appliers(self, old):
        """Returns what lets them go on. Whoever is promoted meanwhile has a backlog."""
        held = [
            pymysql.connect(host=HOST, port=one.port, user="root", ssl_disabled=True)
            for one in self.nodes
            if one is not old
        ]
        for connection in held:
            connection.cursor().execute("LOCK TABLES site_0.queuety_jobs READ")
        return lambda: [connection.close() for connection in held]


class Galera(DatabaseCluster):
    name, kind, check = "galera", MariaDBServer, "galera-takes-writes"
    grants = ()

    def form(self):
        first, *others = self.nodes
        for number, node in enumerate(self.nodes):
            node.initialise()
            node.initialise = lambda: None
            addresses = f"gmcast.listen_addr=tcp://{self._peers[number]};ist.recv_addr={HOST}:{free_port()}"
            node.options += [
                *options_in("galera.cnf"),
                f"--wsrep-cluster-address=gcomm://{','.join(self._peers)}",
                f"--wsrep-node-address={self._peers[number]}",
                f"--wsrep-provider-options={addresses};gcache.size=256M",
                f"--wsrep-sst-receive-address={HOST}:{free_port()}",
            ]
            if os.getuid() == 0:
                # Started by root, the rsync daemon of a state transfer would become a user who cannot write.
                node.directory.parent.chmod(0o755)
                subprocess.run(["chown", "-R", "mysql", node.directory], check=True)
                node.user = "mysql"
        self._start(first, "--wsrep-new-cluster")
        for node in others:
            node.start()
        wait_for(lambda: all(map(self.rejoin, self.nodes)), 120, "the cluster", 0.5)

    def _start(self, node, option):
        node.options.append(option)
        node.start()
        node.options.pop()

    def rejoin(self, node):
        if not node.process.alive:
            recover = [*map(str, node.command()), *node.options, "--wsrep-recover"]
            said = subprocess.run(
                recover, cwd=node.directory, capture_output=True, text=True, check=True
            ).stderr
            position = re.search(r"Recovered position: ([^,\s]+)", said)[1]
            self._start(node, f"--wsrep-start-position={position}")
        answer_or_none(node.port, "SET GLOBAL wsrep_reject_queries = NONE")
        status = {
            name: answer_or_none(node.port, f"SHOW STATUS LIKE 'wsrep_{name}'")
            for name in ("local_state", "cluster_size")
        }
        return status == {"local_state": "4", "cluster_size": str(SIZE)}

    def switch_over(self, old):
        ask(old.port, "SET GLOBAL wsrep_reject_queries = ALL")

    def hold_back_appliers(self, old):
        """Returns what lets them go on. Whoever is promoted meanwhile has a backlog."""
        held = [
            pymysql.connect(host=HOST, port=one.port, user="root") for one in self.nodes if one is not old
        ]
        for connection in held:
            connection.cursor().execute("FLUSH TABLES WITH READ LOCK")
        return lambda: [connection.close() for connection in held]
