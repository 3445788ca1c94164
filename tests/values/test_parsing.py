"""What people type: ordinary spellings work, and an ambiguous one is named."""

from datetime import datetime, timedelta, timezone

import pytest

from queuety_celery import Limit
from queuety_celery.cli import output
from queuety_celery.dashboard import formats
from queuety_celery.values import parsing

MOMENT = datetime(2030, 1, 31, 14, tzinfo=timezone.utc)


@pytest.mark.parametrize(
    "text",
    [
        *(
            show(MOMENT)
            for show in (output.moment, output.moment_from_now, formats.moment, datetime.isoformat)
        ),
        *("2030-01-31T15:00+01:00", "2030-01-31 15:00 UTC+1", "31 Jan 2030 2pm", "31.01.2030 14:00"),
    ],
)
def test_a_moment_is_read(text):
    assert parsing.moment(text) == MOMENT


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1400", "could be a year"),
        ("1801011200123", "Unix timestamp"),
        ("2030-01-31+01:00", "no time of day"),
        ("01/02/2030", "either first"),
        ("2030-01", "lacks its day"),
        ("14:00", "year of four digits"),
        ("2030-01-31 14:00 EST", "names the zone EST"),
        ("2030-01-31 14:00 CET+1", "names the zone CET"),
        ("2030-01-31 14:00 (CET)", "is no date"),
        ("2030-13-45", "is no date"),
    ],
)
def test_an_unclear_moment_is_named(text, cause):
    with pytest.raises(parsing.Unclear, match=cause):
        parsing.moment(text)


@pytest.mark.parametrize("seconds", [0.25, 7.5, 300, 5400, 90 * 86400, 1200 * 86400])
def test_a_length_that_we_print_is_read(seconds):
    assert parsing.length(formats.duration(seconds), is_age=True) == timedelta(seconds=seconds)


def test_ordinary_spellings_are_read():
    assert {parsing.length(text, is_age=True) for text in ("90 days", "90D", " 90d")} == {timedelta(days=90)}
    assert parsing.length("5m") == parsing.length("300") == timedelta(minutes=5)
    assert {Limit("a", rate=text).rate for text in ("100/min", "100 per minute", "100/M")} == {"100/m"}
    assert parsing.whole_number("#64") == 64
    assert parsing.choice("Waiting for signal", ["waiting_for_signal"]) == "waiting_for_signal"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("6m", "minutes or months"),
        ("3 months", "vary"),
        ("90", "no unit"),
        ("1:30", "no unit"),
        ("-1d", "no length"),
    ],
)
def test_an_unclear_age_is_named(text, cause):
    with pytest.raises(parsing.Unclear, match=cause):
        parsing.length(text, is_age=True)
