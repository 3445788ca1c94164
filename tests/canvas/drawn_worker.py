"""Workers import this, with ``--include``."""

from pathlib import Path

from celery.worker.state import total_count

from tests.canvas import drawing
from tests.support.site_app import app, config

drawing.register(app, Path(config.directory))


@app.task(name="drawn.fence")
def fence():
    """How many other tasks this worker has taken. In a solo pool, those before it have ended."""
    return sum(total_count.values()) - total_count[fence.name]
