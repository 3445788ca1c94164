import os
import signal

from queuety_celery import RetryAfter, step_context
from tests.support.inside import perform, record
from tests.support.registration import handler
from tests.support.switches import ServiceDown


def fail_until_attempt(name, succeeding_attempt):
    record(name)
    if step_context().attempt < succeeding_attempt:
        raise ServiceDown(f"attempt {step_context().attempt} failed")
    return {"succeeded_on": succeeding_attempt}


@handler(backoff=[0.05])
def succeed_third_time(state):
    return fail_until_attempt("succeed_third_time", 3)


@handler(max_attempts=4, backoff=[0.2, 0.7])
def succeed_fourth_time(state):
    return fail_until_attempt("succeed_fourth_time", 4)


@handler(backoff=[0.05])
def fail_on_request(state):
    return fail_until_attempt("fail_on_request", state["succeeding_attempt"])


@handler
def fail_with_default_backoff(state):
    return fail_until_attempt("fail_with_default_backoff", 2)


@handler(max_attempts=2, backoff=[600])
def ask_to_wait(state):
    record("ask_to_wait")
    if step_context().attempt <= state["refusals"]:
        raise RetryAfter(state["seconds"])


@handler(max_attempts=2, backoff=[0.05], timeout=1)
def overrun(state):
    perform("overrun", state)
    return {"attempt": step_context().attempt}


@handler(max_attempts=3)
def kill_own_process(state):
    record("kill_own_process")
    os.kill(os.getpid(), signal.SIGKILL)
