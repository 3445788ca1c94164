import pytest

from queuety_celery import DefinitionError, QueuetyError, step_context
from tests.support.desk import Desk


@pytest.mark.parametrize(
    "body", [lambda desk: desk.flow("a"), lambda desk: desk.queuety.workflow("nap").delay(days=1, name="a")]
)
def test_an_endless_workflow_is_an_error(desk, body):
    desk.max_steps = 30
    with pytest.raises(QueuetyError, match="has taken 30 steps and goes on"):
        desk.run(body(desk).repeat_until("a", "never"))


def test_a_fan_out_is_not_taken_for_a_loop(desk):
    desk.max_steps = 30
    flow = desk.queuety.workflow("wide").for_each("items", desk.step("item"))
    flow = flow.start_agents("items", desk.flow("a")).wait_for_agents()
    assert desk.run(flow, {"items": list(range(40))}).status == "completed"


def test_a_stand_in_that_never_ran_gets_a_warning():
    desk = Desk().__enter__()
    flow = desk.flow("a")
    desk.fail("typo")
    desk.replace("a", lambda state: None)
    desk.run(flow)

    with pytest.warns(UserWarning, match=r"never ran: typo\.$"):
        desk.__exit__(None, None, None)


def test_a_handler_is_called_once_with_a_context(desk):
    @desk.queuety.handler
    async def charge(state):
        return {"share": 100 / state["people"], "attempt": step_context().attempt, "_next_step": "elsewhere"}

    assert desk.call(charge, {"people": 4}) == {"share": 25, "attempt": 1, "_next_step": "elsewhere"}
    with pytest.raises(ZeroDivisionError):
        desk.call(charge, {"people": 0})
    with pytest.raises(DefinitionError, match="No handler is named 'typo'"):
        desk.call("typo")
    assert desk.skip(days=1) == 0
