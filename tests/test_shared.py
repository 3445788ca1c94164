"""``shared_handler`` and ``shared_workflow``. They are global, so each case has a process of its own."""

import subprocess
import sys
import textwrap

DECLARED = """
from celery import Celery
from queuety_celery import *
from queuety_celery.testing import WorkflowKit

@shared_handler(limits=[Limit("bank", rate="1/h")])
def double(state):
    return {"n": state["n"] * 2}

flow = shared_workflow("doubling").then(double).then(double)
"""


def output_of(code):
    program = DECLARED + textwrap.dedent(code)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    return (result.stdout + "".join(result.stderr.splitlines()[-1:] * result.returncode)).strip()


def test_they_need_no_app_until_a_dispatch():
    assert "has no Queuety" in output_of("flow.dispatch({'n': 1})")


def test_a_dispatch_goes_through_the_current_app_unless_a_queuety_is_named():
    code = """
        other, current = Queuety(Celery("other")), Queuety(Celery("current"))
        other.register_workflow(flow)
        later = shared_handler(name="later")(lambda state: {"n": 0})
        own = current.handler(name="own")(lambda state: None)
        with WorkflowKit(other) as kit, WorkflowKit(current):
            flow.then(own).dispatch({"n": 1})
            by_name = kit.finish(other.run_workflow("doubling", {"n": 1}))
            longer = kit.run(flow.then(later), {"n": 1})
            print(current_queuety() is current, len(current.list_workflows()), by_name.state, longer.state)
    """

    assert output_of(code) == "True 1 {'n': 4} {'n': 0}"
