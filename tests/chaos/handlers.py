"""Workers import this, with ``--include``."""

from pathlib import Path

from tests.chaos import census
from tests.chaos.outside import OutsideInFiles
from tests.proof import workload
from tests.support.site_app import app, config, queuety

workload.register(
    queuety, OutsideInFiles(Path(config.directory)), without=config.settings["lacking_handlers"]
)
census.answer_in(app, Path(config.directory))
