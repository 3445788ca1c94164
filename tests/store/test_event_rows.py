import pytest

from queuety_celery.store.db.columns import Document, EventDocument

ATTEMPT = {"step_index": 0, "step_name": "pay", "attempt": 1, "claim": 2**62 - 1, "worker": "a@b"}


@pytest.mark.parametrize(
    "details",
    [
        {},
        {"state": {"claim": "1"}},
        {**ATTEMPT, "output": {}, "duration": 0.0},
        {**ATTEMPT, "branch": 0, "error": "half of \ud83d"},
        {**ATTEMPT, "worker": None, "note": None},
    ],
)
def test_an_event_is_read_as_it_was_written_here_or_by_an_earlier_release(details):
    for writer in (EventDocument(), Document()):
        assert EventDocument().process_result_value(writer.process_bind_param(details, None), None) == details


def test_an_attempts_event_is_stored_without_the_names_of_its_usual_fields():
    assert b"step_name" not in EventDocument().process_bind_param(ATTEMPT, None)
