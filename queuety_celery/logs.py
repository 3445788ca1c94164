"""The run, step and attempt on the host's own log records."""

import logging

from celery import current_task

from . import log_context

__all__ = ["RunFilter"]


class RunFilter(logging.Filter):
    """For a logging handler: gives every record ``workflow_id``, ``step_name`` and ``attempt``.

    They are None outside a run. Inside one, control characters in the record's text are escaped.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        fields = log_context.current.get()
        if fields is None and current_task:
            # Celery logs how a task ended after it has returned.
            fields = getattr(current_task.request, log_context.ATTRIBUTE, None)
        for name, value in (fields or log_context.NO_RUN).items():
            vars(record).setdefault(name, value)
        if fields:
            log_context.escape(record)
        return True
