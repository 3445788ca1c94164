"""``queuety metrics``: an exporter for Prometheus."""

import logging
import signal
import threading

import click

from ..admin import Admin
from ..client import Queuety
from ..values import parsing
from .app import pass_queuety
from .arguments import Typed


def _scrape_seconds(text: str) -> float:
    if not 0 < (seconds := parsing.length(text).total_seconds()) <= 3600:
        raise parsing.Unclear(text, "is out of range", "Give more than 0 s and at most an hour")
    return seconds


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", default=9818, show_default=True, type=click.IntRange(0, 65535), help="0 picks a free one."
)
@click.option(
    "--timeout",
    default=5.0,
    show_default=True,
    metavar="TIME",
    type=Typed(_scrape_seconds),
    help="How long a scrape waits for the database.",
)
@pass_queuety
def metrics(queuety: Queuety, host: str, port: int, timeout: float) -> None:
    """Serve Prometheus metrics over HTTP."""
    try:
        from ..metrics import QueuetyCollector
    except ImportError as error:
        raise click.ClickException(str(error)) from None
    from prometheus_client import CollectorRegistry, start_http_server

    logging.basicConfig(format="[%(asctime)s: %(levelname)s] %(message)s")
    # Wrong settings stop it here. A database that is down does not: saying so is its job.
    database = Admin(queuety).database_name
    registry = CollectorRegistry()
    registry.register(QueuetyCollector(queuety, timeout=timeout))
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        message = f"Cannot listen on {host!r}, port {port}: {error}. Choose another --host or --port."
        raise click.ClickException(message) from None
    stopping = threading.Event()
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, lambda *_: stopping.set())
    address = f"[{host}]" if ":" in host else host
    click.echo(f"Metrics of {database} are at http://{address}:{server.server_port}/metrics")
    stopping.wait()
    server.shutdown()
    server.server_close()
