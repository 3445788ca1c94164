from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID

from tests.support.inside import record
from tests.support.registration import handler

MEBIBYTE = 1024 * 1024

STORABLE = {
    "price": Decimal("19.990"),
    "aware": datetime(2031, 3, 4, 5, 6, 7, 890123, timezone(timedelta(hours=5, minutes=30))),
    "naive": datetime.fromisoformat("2031-03-04T05:06:07"),
    "day": date(2031, 3, 4),
    "opening": time(9, 30, 0, 1),
    "uuid": UUID("12345678-1234-5678-1234-567812345678"),
    "blob": bytes(range(256)),
    "floats": [0.1 + 0.2, 1e-320, 1.7976931348623157e308, -0.0, 1.0],
    "big": 2**64 + 1,
    "ordered": {"zebra": 1, "a": 2, "mango": 3},
    "text": "é e\u0301 \U0001f9fe \x00 ' \" \\ \u2028 ",
    "lone_surrogate": "\ud800",
    "lookalike": {"__type__": "decimal", "__value__": "1.5"},
    "constants": [None, True, False, 0, 1, "", [], {}],
}


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


UNSTORABLE = {
    "integer_key": {1: "a"},
    "nan": float("nan"),
    "set": {1, 2},
    "too_deep": nested(101),
}


@handler
def return_storable(state):
    return STORABLE


@handler
def check_storable(state):
    return {"arrived_intact": repr({key: state[key] for key in STORABLE}) == repr(STORABLE)}


@handler(backoff=[0.05])
def return_unstorable(state):
    record("return_unstorable")
    return {"invoice": {"culprit": UNSTORABLE[state["kind"]]}}


@handler(backoff=[0.05])
def return_a_list(state):
    record("return_a_list")
    return ["not", "a", "dict"]


@handler(backoff=[0.05])
def return_bulk(state):
    record("return_bulk")
    return {"bulk": state["character"] * state["length"]}
