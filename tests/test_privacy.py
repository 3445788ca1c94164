"""Redacted values and secrets in errors, and the copies of a customer's values in other runs."""

import pytest
from pydantic import BaseModel, Field, SecretStr, field_serializer

from queuety_celery import END
from queuety_celery.dashboard import create_app
from tests.support.cli import cli
from tests.support.desk import Desk

CARD = "4242 4242 4242 4242"


@pytest.fixture
def desk():
    desk = Desk()
    desk.queuety.app.conf.queuety_redact = ["card*"]
    with desk:
        yield desk


def shown_of(desk, run, caplog):
    get = create_app(desk.queuety).test_client().get
    commands = [("status", "--full"), ("status", "--json"), ("timeline", "--full"), ("timeline", "--json")]
    printed = [cli(desk, command, run, option).stdout for command, option in commands]
    return "".join(
        [
            *printed,
            *(get(url).text for url in ("/", "/runs", f"/runs/{run}", f"/runs/{run}/state")),
            caplog.text,
        ]
    )


def refuse(state, *rest):
    raise ValueError(f"cannot charge {rest[0] if rest else state.pop('card')}")


@pytest.mark.parametrize("where", ["choose", "for_each", "handler", "item", "rejection"])
def test_an_error_does_not_quote_a_redacted_value(desk, caplog, where):
    flow = {
        "choose": lambda: desk.flow().choose("card", {"a": END}),
        "for_each": lambda: desk.flow().for_each("card", desk.step("a")),
        "handler": lambda: desk.flow().then(desk.step("charge", refuse)),
        "item": lambda: desk.flow().for_each("cards", desk.step("charge", refuse)),
        "rejection": lambda: desk.flow().wait_for_approval(),
    }[where]()
    run = desk.settled(
        flow, {} if where == "rejection" else {"card": CARD, "cards": [f"{CARD} {n}" for n in range(40)]}
    )
    if where == "rejection":
        desk.queuety.reject_workflow(run, {"card": CARD})

    assert desk.finish(run).status == "failed"
    assert CARD[:9] not in shown_of(desk, run, caplog)


class Login(BaseModel):
    password: SecretStr


@pytest.mark.parametrize("length", [1, 500])
def test_a_secret_is_never_shown_and_comes_back_whole(caplog, length):
    secret, seen = "hunter2!" * length, []
    with Desk() as desk:

        @desk.queuety.handler(max_attempts=1)
        def log_in(state: Login):
            seen.append(state.password.get_secret_value())
            raise ValueError(f"wrong password {seen[0]}")

        flow = desk.flow().then(desk.step("copy", lambda state: {"again": [state["password"]]})).then(log_in)
        run = desk.run(desk.queuety.workflow("a", state=Login).run_workflow("b", flow), {"password": secret})

        assert (seen, run.state["password"]) == ([secret], secret)
        assert "hunter2" not in "".join(shown_of(desk, run.workflow_id + n, caplog) for n in (0, 1))


@pytest.mark.parametrize("inherit_state", [True, False])
def test_a_search_finds_the_runs_that_a_customers_run_started(desk, inherit_state):
    starting = desk.flow().start_workflows("items", desk.flow("mail"), inherit_state=inherit_state)
    flow = desk.flow().search_by("customer").run_workflow("child", starting)
    desk.run(flow, {"customer": 7, "items": ["a", {"customer": 8}]})

    def found(customer):
        return [run.workflow_id for run in desk.queuety.list_workflows(where={"customer": customer})]

    assert (found(7), found(8)) == ([3, 1], [4])


class Aliased(BaseModel, populate_by_name=True):
    api_key: SecretStr = Field(alias="apiKey")
    name: str = None


class Serialized(Login):
    @field_serializer("password")
    def reveal(self, secret):
        return secret.get_secret_value()


def test_a_secret_stays_one_under_another_key_and_after_a_serializer(desk, caplog):
    typed = desk.run(desk.queuety.workflow("typed", state=Aliased).delay(1), {"api_key": "hunter2"})
    plain = desk.run(desk.flow().delay(1), Serialized(password="hunter2"))

    assert "hunter2" not in "".join(shown_of(desk, run.workflow_id, caplog) for run in (typed, plain))
