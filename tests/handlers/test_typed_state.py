from __future__ import annotations

import enum
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, RootModel, SecretStr

from queuety_celery import END, DefinitionError, InvalidPayload

if TYPE_CHECKING:
    from collections.abc import Mapping


class Speed(enum.Enum):
    SLOW = 1
    FAST = 2


class Line(BaseModel):
    sku: str
    id: UUID = Field(default_factory=uuid4)


class Order(BaseModel):
    model_config = ConfigDict(extra="forbid")

    total: Decimal = Field(alias="orderTotal")
    speed: Speed = Speed.SLOW
    lines: list[Line] = []


class Receipt(BaseModel):
    paid: bool = False
    note: str = "unset"
    lines: list[Line] = []


@dataclass
class Parcel:
    total: Decimal = Decimal(0)
    labels: list[str] = field(default_factory=list)


class Odd(BaseModel):
    url: HttpUrl
    wait: timedelta
    tags: set[str]
    token: SecretStr


def run(desk, handler, payload):
    return desk.run(desk.queuety.workflow("typed").then(desk.queuety.handler(handler)), payload)


def test_a_handler_gets_a_model_and_returns_all_the_fields_of_one(desk):
    def pay(state: Order) -> Receipt:
        assert (state.total, state.speed) == (Decimal("9.90"), Speed.FAST)
        return Receipt(paid=True, lines=[Line(sku="new")])

    state = run(desk, pay, {"orderTotal": Decimal("9.90"), "speed": Speed.FAST, "note": "mine"}).state

    assert (state["paid"], state["note"], state["speed"]) == (True, "unset", 2)
    assert isinstance(state["lines"][0]["id"], UUID)  # or each step would make another


def test_dataclasses_serve_for_state_items_data_and_classes(desk):
    seen, add = [], desk.queuety.handler

    class Pack:
        def handle_item(self, state: Parcel, item: Line, index: int) -> Parcel:
            return Parcel(labels=[*state.labels, item.sku])

    def amend(state: Mapping, data: Parcel) -> Parcel:
        seen.append(data)
        return data

    flow = desk.queuety.workflow("typed").for_each("lines", add(Pack), "out").on_signal("amend", add(amend))
    run = desk.settled(flow.wait_for_signal("never"), {"labels": ["a"], "lines": [Line(sku="b")]})
    desk.queuety.signal(run, "amend", Parcel(Decimal(1)))
    state = desk.finish(run).state

    assert (state["out"]["results"][0]["output"]["labels"], seen) == (["a", "b"], [Parcel(Decimal(1))])
    assert (state["total"], state["labels"]) == (1, [])


def test_a_mismatch_fails_at_once_and_names_the_field_without_its_value(desk):
    def pay(state: Order) -> None:
        raise AssertionError

    status = run(desk, pay, {"orderTotal": 1, "lines": [{"sku": ["4111"]}]})
    attempts = [event for event in desk.queuety.workflow_timeline(status.workflow_id) if event.attempt]

    assert status.error.startswith("InvalidState: ")
    assert "the state does not fit Order: lines.0.sku: Input should be a valid string" in status.error
    assert (len(attempts), "4111" in attempts[0].traceback) == (1, False)


def test_a_payload_is_checked_at_dispatch_and_the_hash_stays(desk):
    step = desk.step("a")
    flow = desk.queuety.workflow("typed", state=Order).then(step)
    with pytest.raises(InvalidPayload, match="payload does not fit Order: orderTotal: Field required"):
        flow.dispatch({"total": 1})
    with pytest.raises(InvalidPayload, match=r"payloads\[1\] does not fit Order"):
        flow.dispatch_many([{"orderTotal": 1}, {}])
    with pytest.raises(DefinitionError, match="state must be"):
        desk.queuety.workflow("typed", state=dict)
    typed, plain = desk.run(flow, Order(orderTotal=3)), desk.run(desk.queuety.workflow("typed").then(step))

    assert typed.state == {"orderTotal": 3, "speed": 1, "lines": []}
    assert typed.definition_hash == plain.definition_hash


def test_a_models_other_types_come_back_as_they_were(desk):
    odd, seen = Odd(url="https://example.com/a", wait=timedelta(hours=1), tags={"a"}, token="hush"), []

    def look(state: Odd) -> None:
        seen.append(state)

    assert run(desk, look, odd).status == "completed"
    assert seen == [odd]


def test_enums_choose_a_branch_and_are_stored_as_their_values(desk):
    decide = desk.queuety.handler(name="decide")(lambda state: Speed.FAST)
    flow = desk.queuety.workflow("typed").choose(decide, {Speed.FAST: END, Speed.SLOW: desk.flow("slow")})
    status = desk.run(flow, {"nested": [Speed.SLOW]})
    desk.queuety.put_artifact(status.workflow_id, "line", Parcel())

    assert (status.status, status.state) == ("completed", {"nested": [1]})
    assert desk.queuety.workflow_artifact(status.workflow_id, "line").content == {"total": 0, "labels": []}


class Countries(RootModel[list[str]]):
    pass


class Renamed(BaseModel):
    read_as: int = Field(0, validation_alias="N")
    written_as: int = Field(0, serialization_alias="W")


class Awkward(BaseModel):
    model_config = ConfigDict(strict=True)

    speed: Speed
    countries: Countries
    by_number: dict[int, Renamed]
    listed: list[Renamed]
    own: int = Field(0, validation_alias="Own")


def test_an_awkward_model_comes_back_as_it_was_given(desk):
    renamed, seen = Renamed(N=5, written_as=6), []
    countries = Countries(["DE", "FR"])
    given = Awkward(speed=Speed.FAST, countries=countries, by_number={1: renamed}, listed=[renamed], Own=7)

    def look(state: Annotated[Awkward | None, "a note"]):
        seen.append(state)
        return {"alone": countries}

    assert run(desk, look, given).state["alone"] == ["DE", "FR"]
    assert seen == [given]


def test_a_task_may_return_a_model_and_a_wait_may_match_one(desk):
    @desk.queuety.app.task(shared=False)
    def task():
        return Receipt(paid=True)

    flow = desk.queuety.workflow("typed").then(desk.queuety.task_step(task))
    waiting = desk.run(flow.wait_for_signal("paid", match_payload=Receipt(note="mine")), {})
    for note in ("other", "mine"):
        desk.queuety.signal(waiting.workflow_id, "paid", {"note": note})

    assert desk.finish(waiting.workflow_id).state == {"paid": True, "note": "mine", "lines": []}
