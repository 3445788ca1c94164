"""Workers import this, with ``--include``."""

from pathlib import Path

from tests.chaos import canvases, census, lasting
from tests.chaos.outside import OutsideInFiles
from tests.proof import money, workload
from tests.support.site_app import app, config, queuety

outside = OutsideInFiles(Path(config.directory))
if config.settings["uses_django"]:
    from tests.chaos import orm

    outside.pay = orm.set_up(config.settings["queuety_url"])
workload.register(queuety, outside, without=config.settings["lacking_handlers"])
money.register(queuety, outside)
canvases.register(app, outside)
lasting.register(queuety, outside)
census.answer_in(app, Path(config.directory))
