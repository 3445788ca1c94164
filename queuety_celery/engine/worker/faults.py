"""Telling the log why a job could not be worked on."""

from ... import log_context
from ...errors import WorkflowNotFound
from ...values.formats import Damaged, NewerFormat

log = log_context.get_logger(__name__)


def report_error(doing: str, run_id: int, error: Exception) -> None:
    about = log_context.about(run_id)
    if isinstance(error, Damaged | WorkflowNotFound):
        log.error("Could not %s: workflow %s is damaged (%s).", doing, run_id, error, extra=about)
    elif isinstance(error, NewerFormat):
        log.warning("Could not %s of workflow %s. %s", doing, run_id, error, extra=about)
    else:
        message = "Could not %s of workflow %s, because of a bug in queuety_celery."
        log.error(message, doing, run_id, exc_info=error, extra=about)
