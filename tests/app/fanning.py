"""Branches and reducers. An item is also the name of the gate and the fault that steer its branch."""

from queuety_celery import END, PermanentError, step_context
from tests.app.order import QUICK_BACKOFF
from tests.support.inside import perform, record
from tests.support.registration import handler
from tests.support.switches import ServiceDown


@handler(backoff=QUICK_BACKOFF)
def shout(state, item, index):
    perform(item, {}, index=index, lap=state.get("count"))
    return item.upper()


@handler
def echo(state, item, index):
    return item


@handler
class Scaler:
    def handle_item(self, state, item, index):
        return item * state["factor"] + index


@handler(backoff=QUICK_BACKOFF)
def succeed_on_attempt(state, item, index):
    record("succeed_on_attempt", index=index)
    if step_context().attempt < item:
        raise ServiceDown(f"attempt {step_context().attempt} failed")
    return step_context().attempt


@handler
def refuse_on_own_lap(state, item, index):
    if item == state["count"]:
        raise PermanentError(f"not on lap {item}")
    return state["count"]


@handler
def measure_key(state, item, index):
    return len(state[item])


@handler
def smuggle(state, item, index):
    state["basket"].append(item)
    return state["basket"]


@handler(backoff=QUICK_BACKOFF)
def gather(state, aggregate):
    perform("gather", {}, aggregate=aggregate)
    return {"outputs": [result["output"] for result in aggregate["results"]]}


@handler(queue="reports")
def gather_in_report(state, aggregate):
    return gather(state, aggregate)


@handler
class Summer:
    def reduce(self, state, aggregate):
        return {"sum": state["factor"] + sum(result["output"] for result in aggregate["results"])}


@handler
def steer(state, aggregate):
    return {"_next_step": state["target"] or END}
