import pytest

from queuety_celery import InvalidPayload
from tests.app import basic, values
from tests.app.values import MEBIBYTE, STORABLE, UNSTORABLE

pytestmark = pytest.mark.all_databases


def test_a_steps_output_reaches_the_next_step_and_the_caller_exactly(site):
    flow = site.queuety.workflow("values").then(values.return_storable).then(values.check_storable)

    # Unlike equality, repr tells apart key orders, offsets, 1 and 1.0, and 0.0 and -0.0.
    assert repr(site.finish(flow.dispatch()).state) == repr({**STORABLE, "arrived_intact": True})


def test_a_payload_reaches_the_step_exactly(site):
    run = site.queuety.workflow("values").then(values.check_storable).dispatch(STORABLE)

    assert site.finish(run).state["arrived_intact"] is True


def test_tuples_become_lists_and_deep_nesting_survives(site):
    run = site.queuety.workflow("copy").then(basic.copy_value).dispatch({"value": (1, values.nested(90))})

    assert site.finish(run).state["copy"] == [1, values.nested(90)]


@pytest.mark.parametrize("kind", UNSTORABLE)
def test_an_unstorable_output_fails_once_and_names_the_key(site, kind):
    run = site.queuety.workflow("bad").then(values.return_unstorable).dispatch({"kind": kind})
    status = site.finish(run)

    assert (status.status, status.state) == ("failed", {"kind": kind})
    assert "invoice" in status.error
    assert "culprit" in status.error
    assert site.effects.names(run) == ["return_unstorable"]


def test_an_output_that_is_no_dict_fails_once(site):
    status = site.finish(site.queuety.workflow("bad").then(values.return_a_list).dispatch())

    assert status.status == "failed"
    assert "list" in status.error
    assert site.effects.names(status.workflow_id) == ["return_a_list"]


def test_an_unstorable_payload_is_refused_and_leaves_no_run(site):
    flow = site.queuety.workflow("refused").then(basic.do_nothing)

    for value in UNSTORABLE.values():
        with pytest.raises(InvalidPayload, match=r"invoice.*culprit"):
            flow.dispatch({"invoice": {"culprit": value}})
    with pytest.raises(InvalidPayload, match="8 MiB"):
        flow.dispatch({"bulk": "x" * (8 * MEBIBYTE + 1)})
    with pytest.raises(InvalidPayload):
        flow.dispatch(["not", "a", "dict"])
    assert site.queuety.list_workflows(name="refused") == []


def test_state_just_under_the_limit_is_stored_even_when_sql_escapes_every_character(site):
    length = 8 * MEBIBYTE - 1024
    flow = site.queuety.workflow("bulk").then(values.return_bulk).compensate_with(basic.do_nothing)
    status = site.finish(flow.dispatch({"character": "'", "length": length}))

    assert status.error is None
    assert status.state["bulk"].count("'") == length


def test_the_limit_counts_the_whole_state(site):
    payload = {"character": "x", "length": 5 * MEBIBYTE, "earlier": "y" * 5 * MEBIBYTE}
    status = site.finish(site.queuety.workflow("bulk").then(values.return_bulk).dispatch(payload))

    assert status.status == "failed"
    assert "8 MiB" in status.error
    assert site.effects.names(status.workflow_id) == ["return_bulk"]


def test_only_an_outputs_new_keys_with_an_underscore_are_left_out(site):
    flow = site.queuety.workflow("private").then(basic.return_private_key).then(basic.look)
    run = flow.dispatch({"_id": "data", "kept": 1})

    expected = {"_id": "data", "kept": 1, "public": {"_nested": 2}}
    assert site.finish(run).state == expected
    assert site.effects.of(run, "look")[0].details["state"] == expected
    assert "_secret" not in repr(site.queuety.workflow_timeline(run))


def test_changing_the_state_in_a_handler_never_reaches_the_run(site):
    run = site.queuety.workflow("meddle").then(basic.meddle).then(basic.look).dispatch({"basket": ["tea"]})

    assert site.finish(run).state == {"basket": ["tea"], "meddled": True}
    assert site.effects.of(run, "look")[0].details["state"]["basket"] == ["tea"]
