"""``queuety dashboard``."""

import os
import secrets
import socket
from typing import Any

import click

from ..admin import Admin
from ..client import Queuety
from .app import pass_queuety
from .output import printable

_USER, _PASSWORD = "QUEUETY_DASHBOARD_USER", "QUEUETY_DASHBOARD_PASSWORD"


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", default=5556, show_default=True, type=click.IntRange(0, 65535), help="0 picks one.")
@click.option(
    "--allowed-host",
    "allowed_hosts",
    multiple=True,
    metavar="NAME",
    help="A name that browsers reach it by, besides localhost. Repeatable.",
)
@click.option("--url-prefix", default="", metavar="PATH", help="Serve under this path, for a reverse proxy.")
@click.option("--flower-url", metavar="URL", help="Link tasks to the Flower at this address.")
@click.option("--read-only", is_flag=True, help="Show no buttons, and refuse every action.")
@pass_queuety
def dashboard(
    queuety: Queuety,
    host: str,
    port: int,
    allowed_hosts: tuple[str, ...],
    url_prefix: str,
    flower_url: str | None,
    read_only: bool,
) -> None:
    """Serve the web dashboard.

    To serve other machines, set QUEUETY_DASHBOARD_USER and QUEUETY_DASHBOARD_PASSWORD.
    """
    try:
        from waitress.server import create_server

        from ..dashboard import create_app
        from ..dashboard.guard import is_loopback
    except ModuleNotFoundError:
        message = "The dashboard needs Flask and waitress: pip install 'queuety_celery[dashboard]'"
        raise click.ClickException(message) from None
    credentials = _credentials()
    family, address = _resolve(host)
    if credentials is None and (allowed_hosts or not is_loopback(address)):
        raise click.UsageError(
            f"The dashboard shows every run's state and can cancel runs. To offer it beyond this machine, "
            f"set {_USER} and {_PASSWORD} in the environment."
        )
    is_everywhere = address in ("0.0.0.0", "::")
    name = "localhost" if is_everywhere else f"[{address}]" if ":" in host else host
    hosts = [*allowed_hosts, name]
    token = None if credentials else secrets.token_urlsafe(24)
    app = create_app(
        queuety,
        credentials=credentials,
        allowed_hosts=hosts,
        read_only=read_only,
        flower_url=flower_url,
        token=token,
    )
    Admin(queuety).check_schema()
    try:
        listener = socket.create_server((address, port), family=family)
    except OSError as error:
        raise click.ClickException(
            f"Cannot listen on {address}, port {port}: {os.strerror(error.errno or 0)}. "
            "Choose another --host or --port."
        ) from None
    prefix = f"/{url_prefix.strip('/')}".rstrip("/")
    # The guard must see a proxy's headers, to know that the visitor is not local.
    options: dict[str, Any] = {"clear_untrusted_proxy_headers": False, "max_request_body_size": 65536}
    server = create_server(app, sockets=[listener], url_prefix=prefix, **options)
    query = f"?token={token}" if token else ""
    click.echo(printable(f"The dashboard is at http://{name}:{listener.getsockname()[1]}{prefix}/{query}"))
    if is_everywhere and not allowed_hosts:
        click.echo("Other machines need --allowed-host, with the name that they reach it by.", err=True)
    server.run()


def _credentials() -> tuple[str, str] | None:
    """Never from the command line, which every user of the machine can read."""
    user, password = os.environ.get(_USER), os.environ.get(_PASSWORD)
    if user is None and password is None:
        return None
    if not user or not password:
        raise click.UsageError(f"Set both {_USER} and {_PASSWORD}, or neither. One is missing or empty.")
    return user, password


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        family, *_, address = min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError):
        raise click.UsageError(f"--host {host!r} is not an address. Try 127.0.0.1.") from None
    return family, str(address[0])
