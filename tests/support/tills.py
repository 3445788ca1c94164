"""Small sagas for tests of what a run owes."""

from queuety_celery import PermanentError


def raising(error):
    def handle(*arguments):
        raise error

    return handle


def declined(*arguments):
    raise PermanentError("declined")


def charging(desk, does=None, *, name="order", **options):
    """Reserves, and then charges. Both steps can be undone."""
    flow = desk.flow("reserve", undoable=True, after=desk.queuety.workflow(name))
    return flow.then(desk.step("charge", does), "charge").compensate_with(desk.step("refund"), **options)


def states_of(desk, handler):
    return [call.state for call in desk.calls if call.name == handler]
