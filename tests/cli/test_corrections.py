"""An operator corrects a state, on the command line and in the dashboard."""

import json
from datetime import datetime
from decimal import Decimal
from uuid import uuid4
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, SecretStr

from tests.dashboard.test_actions import Tab
from tests.support.cli import cli


class Card(BaseModel):
    pin: SecretStr
    holder: str


STATE = {
    "total": Decimal("9.90"),
    "count": 2,
    "paid": True,
    "users": [{"n": 1, "pin": "a"}, {"n": 2, "pin": "b"}],
    "ref": uuid4(),
    "due": datetime(2030, 1, 31, 14, tzinfo=ZoneInfo("Europe/Oslo")),
    "raw": b"\x00",
    "address": {"city": "Oslo", "street": "High", "fee": Decimal("1.00")},
    "lines": [{"price": Decimal("1.10")}],
    "card": Card(pin="8642", holder="Ada"),
}


@pytest.fixture
def run(desk):
    return desk.settled(desk.flow().wait_for_signal("go").search_by("count"), STATE)


@pytest.fixture(params=["command line", "dashboard"])
def correct(request, desk, run):
    """Returns the state, or the message if it is refused."""

    def by_command(values="{}", remove=None, refused=False):
        more = ["--remove", remove] if remove else []
        result = cli(desk, "update-state", run, "--data", values, *more, expect=int(refused))
        return result.stderr if refused else desk.status(run).state

    def by_form(values="{}", remove="", refused=False):
        response = Tab(desk, run).press("update-state", values=values, remove=remove, reason="x")
        assert (response.status_code == 400) is refused
        return response.text if refused else desk.status(run).state

    return by_command if request.param == "command line" else by_form


@pytest.mark.parametrize("typed", ["19.90", '"19.90"', '{"$type": "decimal", "value": "19.90"}'])
def test_a_decimal_stays_one(correct, typed):
    state = correct(f'{{"total": {typed}, "lines": [{{"price": {typed}}}, {{"price": {typed}}}]}}')

    assert repr([state["total"], *(line["price"] for line in state["lines"])]) == repr([Decimal("19.90")] * 3)


def test_nothing_is_deleted_unasked(correct):
    assert correct('{"address": {"city": "Bergen"}}')["address"] == {**STATE["address"], "city": "Bergen"}
    assert correct(remove="address.street")["address"].keys() == {"city", "fee"}


def test_what_is_printed_can_be_fed_back(desk, run, correct):
    before = desk.status(run).state
    lines = cli(desk, "status", run, "--full").stdout
    assert ('{"$type": "decimal", "value": "9.90"}' in lines, "8642" in lines) == (True, False)

    state = correct(json.dumps(json.loads(cli(desk, "status", run, "--json").stdout)["state"]))

    assert (state, repr(state)) == (before, repr(before))


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ({"values": '{"total": "19,90"}'}, "total is of type Decimal"),
        ({"values": '{"count": "3"}'}, "count is of type int"),
        ({"values": '{"due": "2030-02-01 14:00"}'}, "due is of type datetime"),
        ({"values": '{"new": "[redacted]"}'}, "no telling which value"),
        ({"values": '{"ref": 5}'}, "ref is of type UUID"),
        ({"values": '{"paid": "false"}'}, "paid is of type bool"),
        (
            {"values": '{"users": [{"n": 2, "pin": "[redacted]"}, {"n": 1, "pin": "[redacted]"}]}'},
            "no telling",
        ),
        ({"remove": "adress"}, "The state has no key"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(desk, run, correct, typed, cause):
    before = desk.status(run).state

    assert cause in correct(**typed, refused=True)
    assert desk.status(run).state == before


def test_a_skipped_steps_output_keeps_types_too(desk, run):
    cli(desk, "skip-step", f"#{run}", "--data", '{"total": 19.90}')

    assert repr(desk.finish(run).state["total"]) == "Decimal('19.90')"


def test_a_misspelt_field_is_named(desk, run):
    assert "The fields to search by are: count" in cli(desk, "list", "--where", "cuont=2", expect=1).stderr
    assert "No runs match" in cli(desk, "list", "--where", "count=3", "--status", "Failed").stderr


def test_a_piped_table_has_no_formula(desk):
    desk.flow("a").idempotency_key("=1+1").dispatch()

    assert "\t'=1+1\t" in cli(desk, "list").stdout


def test_a_traceback_has_no_escape_codes(desk, monkeypatch):
    def broken(*_, **__):
        raise ValueError("\x1b[2J")

    monkeypatch.setattr(type(desk.queuety), "pause_workflow", broken)
    monkeypatch.setattr(type(desk.queuety), "workflow_status", broken)

    shown = cli(desk, "upgrade", 1, expect=1).stderr

    assert ("ValueError: \\x1b[2J" in shown, "\x1b" in shown) == (True, False)
