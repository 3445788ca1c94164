"""Steps that put markup wherever a user's text can go."""

from queuety_celery import PermanentError, step_context
from tests.support.inside import perform
from tests.support.registration import handler

MARKUP = """"'></title></pre></svg><img src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}"""


@handler(name=f"returns {MARKUP}")
def return_markup(state):
    return {f"output {MARKUP}": MARKUP, "long": MARKUP * 200, "odd": "\ud800\u202e\x1b"}


@handler(name=f"raises {MARKUP}")
def raise_markup(state):
    step_context().heartbeat({"note": MARKUP})
    perform("raise_markup", {})
    raise PermanentError(f"error {MARKUP} \ud800")
