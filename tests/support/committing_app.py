"""A site's app whose ``Task`` base class commits the host's transaction after each task's body."""

import os
import signal

import sqlalchemy
from celery import Celery, Task, current_task

from queuety_celery import PermanentError, Queuety, step_context
from tests.support.site_app import config

app = Celery("committing")
app.conf.update(config.settings)
queuety = Queuety(app)
engine = sqlalchemy.create_engine(config.settings["queuety_url"], poolclass=sqlalchemy.NullPool)


class Committing(Task):
    db = None
    mishap = None

    def __call__(self, *args, **kwargs):
        if Committing.mishap == "skip":
            Committing.mishap = None
            return None
        with engine.connect() as Committing.db:
            try:
                value = super().__call__(*args, **kwargs)
            except PermanentError:
                return None  # swallowed, and rolled back
            mishap, Committing.mishap = Committing.mishap, None
            if mishap == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if mishap == "raise":
                raise ConnectionError("the commit failed")
            if mishap == "repeat":
                Committing.db.rollback()
                self.run(*args, **kwargs)
            Committing.db.commit()
            Committing.mishap = "skip" if mishap == "skip next" else None
            return value


app.Task = Committing  # after Queuety(app), as older Flask set-ups do it


@queuety.handler(name="book", backoff=[0.01])
def book(state, *_):
    step = step_context()
    assert current_task.request.id
    Committing.db.exec_driver_sql("INSERT INTO bookings VALUES (%s, %s)", (step.workflow_id, step.attempt))
    if state.get("mishap") == "swallow":
        raise PermanentError("no such account")
    Committing.mishap = state.get("mishap") if step.attempt == 1 else None
    return {"booked": True}


@queuety.handler(name="nothing", backoff=[0.01])
def nothing(state, *_):
    return None


@app.task(name="book_as_task")
def book_as_task():
    Committing.db.exec_driver_sql("INSERT INTO bookings VALUES (%s, 1)", (step_context().workflow_id,))


queuety.task_step(book_as_task)
