"""The list's filters and causes, and acting on all that it finds."""

import html
import re

import pytest

from queuety_celery import PermanentError
from queuety_celery.dashboard import bulk_page, create_app
from tests.support.dashboards import text_of


@pytest.fixture
def client(desk):
    return create_app(desk.queuety).test_client()


def listed(response):
    return sorted(int(run) for run in re.findall(r'class="id" href="/runs/(\d+)"', response.text))


def hidden(response):
    fields = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', response.text)
    return {name: html.unescape(value) for name, value in fields}


def down(state):
    raise PermanentError("the bank is down")


def failures(desk, count):
    runs = (
        desk.flow()
        .then(desk.step("pay", down))
        .search_by("n")
        .dispatch_many([{"n": n % 2} for n in range(count)])
    )
    desk.drain()
    return runs


def test_an_order_is_found_by_its_key_or_its_customer_and_the_status_is_kept(desk, client):
    flow = desk.flow().search_by("customer", "shop").wait_for_signal("go")
    payloads = [{"customer": 7, "shop": "a&b"}, {"customer": 7}, {"customer": 8}]
    runs = flow.dispatch_many(payloads, keys=["order-1", "order-2", "other"])
    desk.queuety.pause_workflow(runs[1])

    def find(**query):
        return client.get("/runs", query_string=query)

    assert listed(find(key_prefix="order-")) == listed(find(where="customer=7")) == runs[:2]
    both = find(where="customer=7\r\nshop=a&b")
    assert (listed(both), ">customer=7\nshop=a&amp;b</textarea>" in both.text) == (runs[:1], True)
    page = find(where="customer=7", status="paused")
    assert (listed(page), hidden(page)["status"]) == ([runs[1]], "paused")
    assert "2 all 0 running 0 completed 0 failed 1 paused 1 waiting" in text_of(page)
    assert listed(find(created_after="2999-01-01")) == []
    assert [
        find(**bad).status_code for bad in ({"where": "7"}, {"created_after": "soon"}, {"wait_type": "x"})
    ] == [400] * 3


def test_runs_that_are_all_running_show_their_causes(desk, client):
    desk.queuety.handler(name="flaky", backoff=[60])(lambda state: 1 / 0)
    for flow in (desk.flow().delay(days=1), desk.flow().then("flaky"), desk.flow().then("not_deployed")):
        desk.settled(flow)
    desk.flow("a").dispatch()
    causes = re.findall(r'class="cause"[^>]*>([^<]*)', client.get("/runs").text)
    assert causes == ["queued", "handler missing", "backing off", "sleeping"]


def test_a_retry_by_filter_reaches_what_its_preview_showed_and_only_once(desk, client):
    runs = failures(desk, 50)
    address = html.unescape(
        re.search(r'href="(/bulk/retry\?[^"]*)"', client.get("/?where=n=1&error=bank").text)[1]
    )
    preview = client.get(address)
    assert "Retry 25 runs?" in text_of(preview)
    later = failures(desk, 2)
    desk.queuety.cancel_workflow(runs[1])

    progress = text_of(client.post(address, data=hidden(preview)))
    assert "20 of 25. Keep this page open. Retried 24 of 25. 1 had moved on" in progress
    desk.drain()  # and they fail again
    assert "Retried 0 of 25" in text_of(client.post(address, data=hidden(preview)))
    desk.drain()
    assert [run for run in runs + later if len(desk.names(run)) > 1] == runs[3::2]
    assert "dashboard" in {event.actor for event in desk.queuety.workflow_timeline(runs[3])}


def test_a_cancel_by_filter_needs_a_filter_the_form_and_the_right_to_act(desk, client, monkeypatch):
    monkeypatch.setattr(bulk_page, "MOST_AT_ONCE", 2)
    runs, address = failures(desk, 3), "/bulk/cancel?status=failed"
    form = hidden(preview := client.get(address))
    assert "More than these match" in text_of(preview)
    assert client.get("/bulk/cancel").status_code == 400
    assert client.post(address, data={**form, "csrf_token": ""}).status_code == 403
    assert client.post(address, data={**form, "ids": "all"}).status_code == 400
    viewer = create_app(desk.queuety, read_only=True).test_client()
    assert ("/bulk/" in viewer.get("/?status=failed").text, viewer.post(address, data=form).status_code) == (
        False,
        403,
    )

    assert "Cancelled 2 of 2" in text_of(client.post(address, data=form))
    assert [desk.status(run).status for run in runs] == ["failed", "cancelled", "cancelled"]
