"""What the workers and the client of any release load."""

import json
import os
from pathlib import Path

from celery.signals import worker_ready

from tests.released import workflows

config = json.loads(os.environ["QUEUETY_TEST_SITE"])
app, queuety = workflows.build(config["directory"], config["settings"], os.environ.get("WITHOUT", "").split())


@worker_ready.connect
def announce_ready(**_):
    (Path(config["directory"]) / f"{os.getpid()}.ready").touch()
