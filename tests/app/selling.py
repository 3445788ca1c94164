"""Legs whose gates and faults are named after their item, and a signal's handler."""

from tests.support.inside import perform, record
from tests.support.registration import handler


@handler
def transfer(state):
    perform(state["item"], {})
    return {"paid": state["item"]}


@handler
def claw_back(state):
    record("claw_back", "finished", item=state["item"])


@handler
def take_note(state, data):
    record("take_note", "finished")
    return data
