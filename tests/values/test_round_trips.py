"""What a step reads equals what was dispatched or returned, or the store refuses it there and then."""

import dataclasses
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Annotated, Generic, Literal, TypeVar
from uuid import UUID, uuid4

import pydantic
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator
from pydantic.alias_generators import to_camel
from typing_extensions import TypedDict

from queuety_celery import InvalidPayload, Limit
from tests.support.desk import Desk

T = TypeVar("T")


class Colour(Enum):
    RED = 1
    BLUE = 2


class Point(BaseModel, frozen=True):
    x: int


class Name(TypedDict):
    first_name: str


@dataclasses.dataclass
class Box(Generic[T]):
    content: T


LEAVES = [
    (int, st.integers()),
    (str, st.text(max_size=5)),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    (UUID, st.uuids()),
    (bytes, st.binary(max_size=4)),
    (date, st.dates()),
    (datetime, st.datetimes(timezones=st.sampled_from([None, timezone.utc]))),
    (timedelta, st.timedeltas(timedelta(days=-999), timedelta(days=999))),
    (Colour, st.sampled_from(Colour)),
    (Literal[Colour.RED], st.just(Colour.RED)),
    (SecretStr, st.text(max_size=5).map(SecretStr)),
    (frozenset[Point], st.frozensets(st.builds(Point, x=st.integers()), max_size=2)),
    (Name, st.fixed_dictionaries({"first_name": st.text(max_size=3)})),
    (Box[Decimal], st.integers().map(lambda number: Box(Decimal(number)))),
    (Colour | int, st.sampled_from([Colour.RED, 1])),
]
FIELDS = [{}, {}, {}, {"alias": "_id"}, {"validation_alias": "other"}, {"serialization_alias": "out"}]
CONFIGS = [{}, {}, {"alias_generator": to_camel}, {"extra": "allow"}, {"extra": "forbid"}, {"strict": True}]


@st.composite
def typed_values(draw, depth):
    shape = draw(st.sampled_from(["leaf", "leaf", "list", "dict", "optional", "record"])) if depth else "leaf"
    if shape == "leaf":
        kind, values = draw(st.sampled_from(LEAVES))
        return kind, draw(values)
    kind, value = draw(records(depth - 1) if shape == "record" else typed_values(depth - 1))
    containers = {"list": (list[kind], [value]), "dict": (dict[int, kind], {7: value})}
    return containers.get(shape, (kind | None if shape == "optional" else kind, value))


@st.composite
def records(draw, depth=2):
    """A class, and an instance whose fields were set past any validation."""
    fields = {f"my_field{n}": draw(typed_values(depth)) for n in range(draw(st.integers(1, 3)))}
    options = draw(st.sampled_from([*FIELDS, {"exclude": True}]))
    kinds = {name: kind for name, (kind, _) in fields.items()}
    first = next(iter(kinds))
    kinds[first] = Annotated[kinds[first], Field(**options)]
    values = {name: value for name, (_, value) in fields.items()}
    style, config = draw(st.sampled_from(["model", "dataclass", "pydantic"])), draw(st.sampled_from(CONFIGS))
    if style == "model":
        kind = type("Drawn", (BaseModel,), {"__annotations__": kinds, "model_config": ConfigDict(**config)})
        return kind, kind.model_construct(**values)
    if style == "dataclass":
        kind = dataclasses.make_dataclass("Drawn", kinds.items())
    else:
        kind = pydantic.dataclasses.dataclass(type("Drawn", (), {"__annotations__": kinds}))
    record = object.__new__(kind)
    vars(record).update(values)
    return kind, record


def reader(desk, kind, seen):
    def read(state):
        seen.append(state)

    read.__annotations__ = {"state": kind}
    desk.queuety.handler(name="read")(read)
    return "read"


def by_dispatch(desk, record):
    desk.run(desk.flow().then("read"), record)


def by_step(desk, record):
    return desk.run(desk.flow().then(desk.step("make", lambda state: record)).then("read"))


def by_leg(desk, record):
    return desk.run(
        desk.flow().parallel([desk.flow().then(desk.step("make", lambda _: record))]).then("read")
    )


def by_snapshot(desk, record):
    desk.cancel(desk.settled(desk.flow().then(desk.step("a")).compensate_with("read").delay(9), record))


def by_signal(desk, record):
    desk.queuety.signal(desk.settled(desk.flow().wait_for_signal("go").then("read")), "go", record)


def by_export(desk, record):
    run = desk.settled(desk.flow().wait_for_signal("go").then("read"), record)
    desk.queuety.signal(desk.queuety.replay_workflow(desk.queuety.export_workflow(run)), "go")


def by_mend(desk, record):
    run = desk.settled(desk.flow().wait_for_signal("go").then("read"))
    desk.queuety.update_state(run, record)
    desk.queuety.signal(run, "go")


WAYS = [by_dispatch, by_step, by_leg, by_snapshot, by_signal, by_export, by_mend]


@pytest.mark.parametrize("way", WAYS)
def test_a_generated_record_comes_back_equal_or_is_refused_at_once(way):
    outcomes = []

    @settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
    @given(records())
    def check(drawn):
        (kind, record), seen = drawn, []
        with Desk() as desk:
            reader(desk, kind, seen)
            try:
                error = getattr(way(desk, record), "error", None)
            except InvalidPayload as refusal:
                error = f"InvalidPayload: {refusal}"
            desk.drain()
        if error:
            assert (error.startswith("InvalidPayload"), seen) == (True, []), error
        else:
            assert seen == [record]
        outcomes.append(error is None)

    check()
    assert sum(outcomes) > len(outcomes) / 3


class Charge(BaseModel):
    kind: Literal["charge"] = "charge"
    amount: int


class Refund(BaseModel):
    kind: Literal["refund"] = "refund"
    amount: int


class Verdict(BaseModel):
    ok: bool = False
    notes: list[str] = []


@dataclasses.dataclass
class Counted:
    count: int = dataclasses.field(init=False, default=0)


class Hidden(BaseModel):
    note: str = Field("", exclude=True)


class Camel(BaseModel, alias_generator=to_camel):
    full_name: Name


class Points(BaseModel):
    points: frozenset[Point]


def with_changes(record, **changes):
    vars(record).update(changes)
    return record


def verdict_with_a_note():
    verdict = Verdict()
    verdict.notes.append("late")
    return verdict


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        (Charge | Refund, Refund(amount=30)),
        (Verdict, verdict_with_a_note()),
        (Camel, Camel(fullName={"firstName": "Ada"})),
        (Points, Points(points={Point(x=1)})),
        (Box[Point], Box[Point](Point(x=1))),
    ],
)
def test_defaults_aliases_and_generics_come_back_as_returned(desk, kind, record):
    seen = []
    flow = desk.flow().then(desk.step("make", lambda state: record)).then(reader(desk, kind, seen))

    desk.run(flow, {"ok": True})

    assert seen == [record]


@pytest.mark.parametrize(
    ("record", "field"), [(Hidden(note="x"), "note"), (with_changes(Counted(), count=3), "count")]
)
def test_what_a_class_would_lose_is_refused_with_its_path(desk, record, field):
    with pytest.raises(InvalidPayload, match=rf"payload\['order'\] is a .* {field} would come back"):
        desk.flow("a").dispatch({"order": record})


class Order(BaseModel):
    account: int
    ref: UUID = Field(default_factory=uuid4)


def test_a_dispatch_stores_the_validated_state(desk):
    seen, flow = [], desk.queuety.workflow("typed", state=Order)
    flow = flow.then(reader(desk, Order, seen)).then("read").delay(9)
    flow = flow.with_limit(Limit("account", concurrency=1, per="account"))

    runs = [desk.settled(flow, {"account": account, "other": 1}) for account in ("7", 7)]

    assert seen[0] == seen[1] == Order(**desk.status(runs[0]).state)
    assert (desk.status(runs[0]).state["other"], desk.status(runs[1]).wait_type) == (1, "limit")


class Price(BaseModel, extra="allow"):
    currency: str = "USD"
    cents: int = 0

    @model_validator(mode="before")
    @classmethod
    def from_old_key(cls, data):
        return {**data, "currency": data["ccy"]} if "ccy" in data else data

    @field_validator("cents")
    @classmethod
    def from_units(cls, units):
        return units * 100


@pytest.mark.parametrize("state", [None, Price])
def test_a_model_reads_the_state_as_pydantic_alone_would(desk, state):
    seen, payload = [], {"ccy": "JPY", "cents": 5, "note": "x"}

    desk.run(desk.queuety.workflow("typed", state=state).then(reader(desk, Price, seen)), payload)

    assert seen == [Price.model_validate(payload)]


@pytest.mark.parametrize("result_key", [None, "payment"])
def test_a_uuid_is_matched_and_found_by_its_text(desk, result_key):
    order = uuid4()
    flow = desk.flow().search_by("order").wait_for_signal("paid", result_key, correlation_key="order")
    run = desk.settled(flow, {"order": order})

    desk.queuety.signal(run, "paid", {"order": str(order)})

    assert (desk.finish(run).status, desk.status(run).state["order"]) == ("completed", order)
    for value in (order, str(order)):
        assert [one.workflow_id for one in desk.queuety.list_workflows(where={"order": value})] == [run]


class Loose(Order, use_enum_values=True):
    name: str = None
    home: pydantic.HttpUrl = "https://example.com/"


class Defaults(BaseModel, use_enum_values=True):
    colour: Colour = Colour.RED
    price: Decimal = 0.1


def test_a_default_that_pydantic_would_not_accept_spoils_nothing_else(desk):
    run = desk.run(desk.queuety.workflow("typed", state=Loose).delay(1), {"account": "7"})

    assert (run.state["account"], type(run.state["ref"])) == (7, UUID)
    assert desk.run(desk.flow().delay(1), Defaults()).state == {"colour": 1, "price": 0.1}
