from functools import wraps
from types import SimpleNamespace

import pytest

from queuety_celery import step_context
from tests.support.desk import Desk


class Declined(Exception):
    pass


class Shop(Desk):
    """A kit whose tasks note their calls."""

    def __init__(self):
        super().__init__()
        self.seen, self.broken, self.sent = [], set(), []
        self.durable = self.queuety.durable

    def task(self, body=None, **options):
        def declare(body):
            @wraps(body)
            def noted(*args, **kwargs):
                own = args[1:] if options.get("bind") else args
                self.seen.append((body.__name__, *own, *([dict(kwargs)] if kwargs else [])))
                self.sent.append(SimpleNamespace(**step_context().facts._asdict(), at=self.now))
                if body.__name__ in self.broken:
                    raise Declined(body.__name__)
                return body(*args, **kwargs)

            noted.__name__ = "task"  # Celery writes this name into code, where a lambda's cannot stand
            return self.app.task(name=body.__name__, shared=False, typing=False, **options)(noted)

        return declare(body) if body else declare

    def echo(self, name, **options):
        """A task that returns its name."""

        def body(*args, **kwargs):
            return name

        body.__name__ = name
        return self.task(body, **options)

    def ended(self, canvas, *args, **options):
        result = self.durable(canvas).apply_async(args, **options)
        self.finish(result.workflow_id)
        return result

    @property
    def called(self):
        return [call[0] for call in self.seen]


@pytest.fixture
def shop():
    with Shop() as shop:
        yield shop
