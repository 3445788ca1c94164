"""Starts a worker and the site: ``make demo-agent``. It needs no server, as ``demo.py`` needs none."""

import argparse
import os
import signal
import socket
import sys
from contextlib import suppress

import common
import uvicorn

from queuety_celery import QueuetyError


def main():
    parser = argparse.ArgumentParser(description="Serve the agent on this machine.")
    parser.add_argument("--port", type=int, default=8000, help="0 picks one")
    with (
        socket.create_server(("127.0.0.1", parser.parse_args().port)) as listener,
        common.sandbox() as folder,
    ):
        os.environ["EXAMPLE_RELAY"] = "on"  # it publishes what a request's transaction has stored
        # Importing them makes the app, which has to happen inside the sandbox.
        from . import agent, web

        with common.own_queue(agent.app):
            agent.queuety.migrate()
            if any(run.name != "answer" for run in agent.queuety.list_workflows(limit=1000)):
                sys.exit(
                    "This database has another app's runs, which our relay would take. Use an empty one."
                )
            with common.worker(agent.__name__, folder / "worker.log"):
                print(f"Open http://127.0.0.1:{listener.getsockname()[1]}/ and stop with Ctrl-C.", flush=True)
                options = uvicorn.Config(web.site, log_level="warning", timeout_graceful_shutdown=1)
                uvicorn.Server(options).run([listener])


signal.signal(signal.SIGTERM, signal.default_int_handler)
try:
    with suppress(KeyboardInterrupt):
        main()
except (QueuetyError, OSError) as error:
    sys.exit(f"The example cannot run. {error}")
