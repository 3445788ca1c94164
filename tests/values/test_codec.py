import json
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from queuety_celery import InvalidPayload
from queuety_celery.values.codec import decode, encode
from tests.app.values import STORABLE, nested

offsets = st.integers(-1439, 1439).map(lambda minutes: timezone(timedelta(minutes=minutes)))
keys = st.text() | st.sampled_from(["$type", "value", "__type__", "__value__"])
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(st.characters(exclude_categories=())),
    st.sampled_from(["decimal", "dict", "$type"]),
    st.binary(),
    st.decimals(allow_nan=False, allow_infinity=False),
    st.uuids(),
    st.dates(),
    st.times(timezones=st.none() | offsets),
    st.datetimes(timezones=st.none() | offsets),
)
storable = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=20)


@seed(20240611)
@settings(max_examples=200, deadline=None, database=None)
@given(storable)
def test_values_come_back_exactly(value):
    assert repr(decode(encode(value))) == repr(value)


@pytest.mark.parametrize("key", STORABLE)
def test_a_dict_that_looks_like_an_envelope_stays_that_dict(key):
    lookalike = json.loads(encode(STORABLE[key]))

    assert repr(decode(encode(lookalike))) == repr(lookalike)


def test_a_repeated_hour_keeps_its_zone_and_its_instant():
    moment = datetime(2031, 10, 26, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1)

    assert repr(decode(encode(moment))) == repr(moment)


def test_integers_too_long_to_print_come_back():
    assert decode(encode(-(10**5000))) + 10**5000 == 0


def test_nesting_stops_after_100_levels():
    assert decode(encode(nested(100))) == nested(100)
    with pytest.raises(InvalidPayload, match="100"):
        encode(nested(101))


def test_a_value_that_contains_itself_is_refused():
    loop = {}
    loop["again"] = loop

    with pytest.raises(InvalidPayload, match="again"):
        encode(loop)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), Decimal("NaN"), {None: 1}, {1}, object(), 1j])
def test_a_refusal_names_the_path(value):
    with pytest.raises(InvalidPayload, match=r"lines.*1.*price"):
        encode({"lines": [{}, {"price": value}]})
