"""Brokers that answer, but take no messages or rank them differently."""

import subprocess
import sys

import pytest

from tests.app import basic
from tests.support import doctor, tours
from tests.support.redis_server import RedisServer
from tests.support.server import HOST
from tests.support.waiting import wait_for

ALARM = "Cannot publish to the broker (RabbitMQ blocks"


def count_up(site):
    return site.queuety.workflow("count").then(basic.increment)


@pytest.mark.slow
def test_a_rabbitmq_alarm_leaks_no_connection_and_holds_up_one_dispatch_only(lab, caplog):
    rabbit = lab.server("rabbitmq")
    site = lab.site("mariadb", rabbit)
    runs = [count_up(site).dispatch()]
    rabbit.evaluate("rabbit_disk_monitor:set_disk_free_limit(1 bsl 60)")
    wait_for(lambda: rabbit.evaluate("length(rabbit_alarm:get_alarms())") == "1")

    wait_for(lambda: runs.append(count_up(site).dispatch()) or ALARM in caplog.text)
    # Each of these waits out a time-out, so the publisher has had time for as many new connections.
    for _ in range(2):
        assert "short of disk space or memory" in doctor.problem(site, "broker")
    runs += [count_up(site).dispatch() for _ in range(5)]

    assert [job.status for job in site.jobs(*runs[-5:])] == ["pending"] * 5
    assert not site.queuety._engine.relay.ready()
    assert int(rabbit.evaluate("length(rabbit_networking:connections())")) <= 1 + 2
    assert caplog.text.count(ALARM) == 1 + 2  # each doctor has a publisher of its own
    rabbit.evaluate("rabbit_disk_monitor:set_disk_free_limit(1)")
    wait_for(site.queuety._engine.relay.ready)
    site.start_worker()
    assert {site.finish(run).state["count"] for run in runs} == {1}


def test_a_full_redis_is_tried_with_growing_pauses_and_reported_once(lab, caplog):
    server = lab.server("redis")
    site = lab.site("mariadb", server)
    site.broker.config_set("maxmemory", 1)

    def counted(section, name):
        return site.broker.info(section).get(name, 0)

    connections = counted("stats", "total_connections_received")
    runs = [count_up(site).dispatch() for _ in range(50)]
    wait_for(lambda: counted("errorstats", "errorstat_OOM")["count"] >= 3)

    assert counted("stats", "total_connections_received") - connections < 25
    assert caplog.text.count("used memory > 'maxmemory'") == 1
    assert "takes no messages" in doctor.problem(site, "broker")
    site.broker.config_set("maxmemory", 0)
    site.start_worker()
    assert {site.finish(run).state["count"] for run in runs} == {1}


class Sentinel(RedisServer):
    ready_message = "+monitor master"
    master_port = None

    def command(self):
        config = self.directory / "sentinel.conf"
        config.write_text(
            f"bind {HOST}\nport {self.port}\nsentinel monitor main {HOST} {self.master_port} 1\n"
        )
        return [super().command()[0], config, "--sentinel"]


def test_a_frozen_sentinel_is_passed_over(lab):
    master = lab.server("redis")
    frozen, healthy = (Sentinel(lab.directory / name) for name in ("frozen", "healthy"))
    frozen.master_port = healthy.master_port = master.port
    with frozen, healthy:
        settings = {
            "broker_url": ";".join(f"sentinel://{HOST}:{one.port}/0" for one in (frozen, healthy)),
            # With any options of their own, Sentinels inherit no time-out.
            "broker_transport_options": {"master_name": "main", "sentinel_kwargs": {"client_name": "shop"}},
        }
        site = lab.site("mariadb", master, settings)
        frozen.freeze()

        count_up(site).dispatch()

        assert site.queue_length() == 1


@pytest.mark.parametrize(("default", "normal"), [(None, 4), (7, 7)])
@pytest.mark.slow
def test_normal_ranks_with_the_hosts_tasks_on_a_quorum_queue(lab, default, normal):
    """RabbitMQ 4.3 takes no priority for 4, by its docs. An older server shows what it would be sent."""
    settings = {"task_default_queue_type": "quorum", "task_default_exchange_type": "topic"}
    site = lab.site("mariadb", lab.shared_server("rabbitmq"), {**settings, "task_default_priority": default})
    for priority in ("low", "normal", "high", "urgent"):
        count_up(site).with_priority(priority).dispatch()

    with site.app.connection_for_read() as connection:
        sent = [connection.default_channel.basic_get("celery").properties["priority"] for _ in range(4)]

    assert sent[1] == normal
    assert sent == sorted(set(sent))


@pytest.mark.slow
def test_a_fan_out_does_not_wait_for_a_chord_under_the_auth_serializer(lab, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=shop"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {
        **tours.NO_SECOND_CHANCE,
        "security_key": str(key),
        "security_certificate": str(certificate),
        "security_cert_store": str(certificate),
        "task_serializer": "auth",
        "accept_content": ["auth"],
    }
    site = lab.site("mariadb")
    # Setting up security changes kombu for the whole process, so the dispatch has one of its own.
    run = int(site.run(sys.executable, "-m", "tests.support.signed", settings=settings).stdout)
    # With no relay, only a branch or the chord can start the join.
    worker = site.start(
        "worker",
        [sys.executable, "-m", "celery", "-A", "tests.support.signed", "worker", "--concurrency=1"],
        settings={**settings, "queuety_embedded_relay": False},
    )

    assert site.finish(run).status == "completed"
    assert "The result backend failed" not in worker.log()
