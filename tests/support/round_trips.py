"""A worker that includes this logs how many commands each task sent to the database from its own thread."""

import logging
import threading

from celery.signals import task_postrun, task_prerun
from pymysql.connections import Connection

_task = threading.local()
# Queries, commits, rollbacks and pings all go through this method.
_execute_command = Connection._execute_command


def _counted(*arguments):
    _task.round_trips = getattr(_task, "round_trips", 0) + 1
    return _execute_command(*arguments)


Connection._execute_command = _counted


@task_prerun.connect
def start_counting(**_):
    _task.round_trips = 0


@task_postrun.connect
def report(**_):
    logging.getLogger(__name__).info("The task made %d round trips.", _task.round_trips)
