"""Workers import this, with ``--include``."""

from tests.support import limited
from tests.support.site_app import queuety

limited.register(queuety)
