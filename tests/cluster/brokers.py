"""Brokers that fail over: Redis under Sentinel, and three RabbitMQ nodes with quorum queues."""

from contextlib import suppress

import redis

from tests.cluster.databases import HAProxy
from tests.support.programs import find_program
from tests.support.rabbitmq_server import RabbitMQServer
from tests.support.redis_server import RedisServer
from tests.support.server import HOST, Server
from tests.support.waiting import wait_for

_MASTER = "workflows"


class Sentinel(Server):
    name = "sentinel"
    ready_message = "+monitor"

    def __init__(self, directory, master):
        super().__init__(directory)
        rules = (
            f"monitor {_MASTER} {HOST} {master.port} 2",
            f"down-after-milliseconds {_MASTER} 2000",
            f"failover-timeout {_MASTER} 5000",
        )
        (directory / "sentinel.conf").write_text(
            f"bind {HOST}\nport {self.port}\n" + "".join(f"sentinel {rule}\n" for rule in rules)
        )

    def command(self):
        return [find_program("redis-server", "redis-server"), "sentinel.conf", "--sentinel"]


class RedisUnderSentinel:
    name = "sentinel"

    def __init__(self, directory, stack):
        self.nodes = [RedisServer(directory / f"redis{number}") for number in range(2)]
        stack.enter_context(self.nodes[0])
        self.nodes[1].options = ["--replicaof", HOST, self.nodes[0].port]
        stack.enter_context(self.nodes[1])
        self._sentinels = [
            stack.enter_context(Sentinel(directory / f"sentinel{number}", self.nodes[0]))
            for number in range(3)
        ]
        self.settings = {"broker_transport_options": {"master_name": _MASTER}}
        self.wait_until_whole()

    def create_database(self):
        return ";".join(f"sentinel://{HOST}:{one.port}/0" for one in self._sentinels)

    def primary(self):
        port = redis.Redis(HOST, self._sentinels[0].port).sentinel_master(_MASTER)["port"]
        return next(node for node in self.nodes if node.port == port)

    def wait_for_writes(self, old):
        wait_for(lambda: self.primary() is not old, 60)

    def wait_until_whole(self):
        primary = self.primary()
        for node in self.nodes:
            if not node.process.alive:
                node.options = ["--replicaof", HOST, primary.port]
                node.start()

        def is_known(sentinel):
            client = redis.Redis(HOST, sentinel.port)
            links = [
                one.get("master-link-status")
                for one in client.sentinel_slaves(_MASTER)
                if not one["is_sdown"]
            ]
            return links == ["ok"] and len(client.sentinel_sentinels(_MASTER)) == 2

        wait_for(lambda: all(map(is_known, self._sentinels)), 90, "the Sentinels to know the replica", 0.2)


class QuorumQueues:
    name = "rabbitmq"

    def __init__(self, directory, stack):
        self.nodes = first, *others = [RabbitMQServer(directory / f"rabbitmq{number}") for number in range(3)]
        stack.enter_context(first)
        for node in others:
            node.join(first)
            stack.enter_context(node)
        # Given a list of URLs, a worker that reconnects spends 17 s on declaring its queues at the dead one.
        self._proxy = stack.enter_context(
            HAProxy.before(directory / "amqp", [one.port for one in self.nodes])
        )
        self.settings = {
            "task_default_queue_type": "quorum",
            "task_default_exchange_type": "topic",
            "broker_transport_options": {"confirm_publish": True},
        }

    def create_database(self):
        self._vhost = self.nodes[0].create_database().rpartition("/")[2]
        return f"amqp://guest:guest@{HOST}:{self._proxy.port}/{self._vhost}"

    def _ask(self, node, what):
        queue = f'rabbit_misc:r(<<"{self._vhost}">>, queue, <<"celery">>)'
        with suppress(RuntimeError):
            return node.evaluate(
                f"{{ok, Q}} = rabbit_amqqueue:lookup({queue}), rabbit_amqqueue:info(Q, [{what}])"
            )
        return ""

    def primary(self, other_than=None):
        """The node that leads the queue."""
        leader = self._ask(next(node for node in self.nodes if node is not other_than), "leader")
        return next(
            (node for node in self.nodes if node.node_name in leader and node is not other_than), None
        )

    def wait_for_writes(self, old):
        wait_for(lambda: self.primary(old), 60, interval=0.2)

    def wait_until_whole(self):
        for node in self.nodes:
            if not node.process.alive:
                node.start()
        wait_for(lambda: self._ask(self.nodes[0], "online").count("@") == len(self.nodes), 90, interval=0.5)
