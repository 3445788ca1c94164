"""What the dashboard's pages say, and that they stay bounded."""

import re
from decimal import Decimal

import pytest

from queuety_celery import CANCEL, PermanentError
from queuety_celery.dashboard import create_app, run_list, timeline
from queuety_celery.dashboard.formats import duration
from queuety_celery.inspection import counts, route
from queuety_celery.store.queries import jobs
from queuety_celery.testing import WorkflowKit
from tests.app.basic import copy_value
from tests.app.fanning import echo, shout
from tests.support.dashboards import form_of, link, step_states, text_of


@pytest.fixture
def kit(offline_queuety):
    offline_queuety.handler(name="tick")(lambda state: {"n": state.get("n", 0) + 1})
    offline_queuety.handler(name="leap")(lambda state: {"_next_step": "last"})
    with WorkflowKit(offline_queuety) as kit:
        yield kit


@pytest.fixture
def flow(kit):
    return kit.queuety.workflow("flow")


@pytest.fixture
def client(kit):
    return create_app(kit.queuety).test_client()


def listed(response):
    return [int(run_id) for run_id in re.findall(r'class="id" href="/runs/(\d+)"', response.text)]


@pytest.mark.all_databases
def test_filters_counts_and_pages(private_site, monkeypatch):
    monkeypatch.setattr(run_list, "PAGE", 2)
    monkeypatch.setattr(counts, "MOST_COUNTED", 3)
    queuety = private_site.queuety
    gate = queuety.workflow("gate").wait_for_approval()
    waiting = [gate.idempotency_key(key).dispatch() for key in ("key", "KEY", "key ", "%")]
    queuety.pause_workflow(paused := gate.dispatch())
    parent = queuety.workflow("Gate").start_workflows("items", gate).dispatch({"items": [1, 2, 3, 4, 5]})
    get = create_app(queuety).test_client().get

    assert "3+ all 0 running 1 completed 0 failed 1 paused 3+ waiting for signal" in text_of(get("/runs"))
    assert "1 all 0 running 1 completed 0 failed 0 paused" in text_of(get("/?name=Gate"))
    assert "1 all 0 running 0 completed 0 failed 0 paused 1 waiting" in text_of(get("/?key=key"))
    assert "3+ all 0+ running" in text_of(get(f"/?parent={parent}"))
    assert listed(get("/?name=gate&status=paused")) == [paused]
    assert [listed(get("/", query_string={"key": key})) for key in ("key", "KEY", "key ", "%")] == [
        [run_id] for run_id in waiting
    ]
    assert "No runs here" in text_of(get("/?compensation=failed"))
    seen, query = [], f"?parent={parent}"
    while query:
        seen += listed(page := get(f"/{query}"))
        query = link(page, "Older")
    assert seen == queuety.workflow_status(parent).state["started_workflow_ids"][::-1]
    assert "Children 3+ in all 3+ waiting for signal" in text_of(get(f"/runs/{parent}"))


@pytest.mark.all_databases
@pytest.mark.slow_on_mysql
def test_a_fan_out_is_paged_and_long_values_are_cut_short(site, monkeypatch):
    monkeypatch.setattr(timeline, "PAGE", 4)
    monkeypatch.setattr(timeline, "_SHORT", 4)
    long, noise = "é" * 300_000, "".join(str(number**7) for number in range(2000))
    flow = site.queuety.workflow("import").then(copy_value).for_each("items", echo, keep_results=False)
    site.faults.inject("bad", permanent=True)
    payload = {"value": long, "items": [noise, *range(9)], "words": ["bad"], "price": Decimal("19.90")}
    run_id = flow.for_each("words", shout, name="words").dispatch(payload)
    site.finish(run_id)
    get = create_app(site.queuety).test_client().get

    page = get(f"/runs/{run_id}")
    assert len(page.data) < 40_000
    assert 'price {"$type": "decimal", "value": "19.90"}' in text_of(page)
    assert "Of 1 branches, 0 succeeded and 1 failed." in text_of(page)
    assert "branch completed" not in text_of(page)
    assert get(re.search(r'href="([^"]+)">Show all 600.0 kB', page.text)[1]).json == long
    assert get(f"/runs/{run_id}/state").json["items"] == payload["items"]

    events = site.queuety.workflow_timeline(run_id)
    for first, label, order in (("?events=all", "Earlier", -1), ("?events=all&after=0", "Later", 1)):
        query, pages, outputs = first, [], []
        while query:
            page = get(f"/runs/{run_id}{query}")
            pages.append(re.findall(r'class="kind">([\w ]+)<', page.text))
            outputs += [get(url).json for url in re.findall(r'href="([^"]+)">Whole output', page.text)]
            query = link(page, label)
        assert [kind.replace(" ", "_") for kinds in pages[::order] for kind in kinds] == [
            e.kind for e in events
        ]
        assert all(item in outputs for item in [*payload["items"], {"copy": long}])


def test_many_keys_and_many_steps_are_paged(kit, flow, client):
    for _ in range(70):
        flow = flow.then("tick")
    url = f"/runs/{flow.dispatch({f'key{number}': number for number in range(60)})}"
    page = client.get(url)
    assert "key49 49 50 of 60 keys" in text_of(page)
    assert "key59 59 10 of 60 keys" in text_of(client.get(url + link(page, "Next keys")))
    assert len(step_states(page)) == 60
    assert len(step_states(client.get(url + link(page, "Draw all")))) == 70


def test_a_step_that_chose_cancel_has_no_arrow_to_itself(kit, flow, client):
    run_id = kit.run(flow.then("tick").goto(CANCEL)).workflow_id
    page = client.get(f"/runs/{run_id}")
    assert "goto · cancel" in text_of(page)
    assert 'class="why"' not in page.text


def test_the_graph_shows_jumps_time_outs_loops_and_forks(kit, flow, client, monkeypatch):
    flow = (
        flow.wait_for_signal("never", timeout=5, on_timeout="tick")
        .then("tick", "avoided")
        .then("tick", "tick")
    )
    flow = (
        flow.repeat_until("tick", "n", 6).then("leap").then("tick").wait_for_input(name="last").then("tick")
    )
    run_id = kit.run(flow).workflow_id
    page = client.get(f"/runs/{run_id}")
    states = ["timed_out", "skipped", "completed", "completed", "completed", "skipped", "waiting", "pending"]
    assert step_states(page) == states
    assert sorted(re.findall(r'class="why"[^>]*>(\w+)', page.text)) == ["jump", "timeout", "until"]
    assert "6 passes" in text_of(page)
    assert step_states(client.get(f"/runs/{kit.queuety.fork_workflow(run_id)}"))[:7] == [
        *["inherited"] * 6,
        "waiting",
    ]
    assert step_states(client.get(f"/runs/{run_id}?events=problems")) == states

    monkeypatch.setattr(route, "_EVENTS_AT_EACH_END", 4)
    monkeypatch.setattr(timeline, "PAGE", 4)
    page = client.get(f"/runs/{run_id}")
    assert step_states(page) == [state.replace("skipped", "passed") for state in states]
    assert "+ passes" in text_of(page)


def test_each_branch_of_a_parallel_step_shows_how_it_ended(kit, flow, client):
    kit.fail("leap")
    run_id = kit.run(flow.parallel(["tick", "leap"], "both")).workflow_id
    assert "1 of 2 tick completed leap failed" in text_of(client.get(f"/runs/{run_id}"))


def test_why_a_run_is_not_moving(kit, flow, client):
    def says(run_id):
        return text_of(client.get(f"/runs/{run_id}"))

    kit.fail("tick", ConnectionError("gateway down"), times=1)
    retrying = flow.then("tick", "pay").must_complete_within(days=2).dispatch()
    missing = flow.then("shop.new_step").dispatch()
    hook = flow.wait_for_signal("paid", correlation_key="order", timeout=7200).dispatch({"order": 7})
    waiter = flow.wait_for_workflows([hook, retrying], name="both").dispatch()
    kit.drain()

    assert "Step “pay” failed, and will be tried again ConnectionError: gateway down" in says(retrying)
    assert re.search("Attempt 2 is due at .* Its deadline is", says(retrying))
    for run_id in (retrying, missing, hook, waiter):
        assert kit.queuety.explain_workflow(run_id).message in says(run_id)
    assert "No worker has the handler “shop.new_step”" in says(missing)
    assert (
        """waits for the signal “paid”. The signal's data must contain {"order": 7}. It times out at"""
        in says(hook)
    )
    assert "Approve" not in says(hook)
    kit.finish(retrying)
    assert "Waiting for 1 more of 2 runs at step “both”" in says(waiter)
    assert f"#{hook} waiting for signal Steps" in says(waiter)

    kit.fail("tick", PermanentError("declined"))
    undone = kit.run(flow.then("leap").compensate_with("leap").then("tick", "last").compensate_on_failure())
    assert "Its compensations have all run. It cannot be retried" in says(undone.workflow_id)
    assert "<button" not in client.get(f"/runs/{undone.workflow_id}").text


@pytest.mark.databases("sqlite")
def test_work_that_nobody_publishes_is_pointed_out(private_site):
    with private_site.engine.begin() as db:
        run_id = private_site.queuety.workflow("flow").then(copy_value, "pay").dispatch(connection=db)
    page = create_app(private_site.queuety).test_client().get(f"/runs/{run_id}")
    assert "Step “pay” has not reached the broker. No relay is running" in text_of(page)


@pytest.mark.databases("sqlite")
def test_a_queue_without_a_worker_and_a_lost_worker_are_pointed_out(private_site):
    run_id = private_site.queuety.workflow("flow").on_queue("reports").then(copy_value, "pay").dispatch()
    get = create_app(private_site.queuety).test_client().get
    assert "is on the queue “reports”, which no worker consumes" in text_of(get(f"/runs/{run_id}"))

    database = private_site.queuety._engine.database
    assert database.run(lambda db: jobs.claim(db, run_id, "1", 7, 0, "gone@host", "task"))
    assert "Step “pay” has lost its worker, gone@host." in text_of(get(f"/runs/{run_id}"))


def test_mistakes_get_a_page_that_names_them(kit, flow, client):
    run_id = kit.run(flow.then("tick")).workflow_id
    for url, status, message in [
        ("/runs/999", 404, "There is no workflow with id 999"),
        ("/?id=0", 404, "There is no workflow with id 0"),
        (f"/runs/{2**64}", 404, "Not Found"),
        ("/runs/999/state", 404, "There is no workflow with id 999"),
        (f"/runs/{run_id}/outputs/99", 404, "has no output"),
        (f"/runs/{run_id}/values/{'é' * 64}", 404, "Not Found"),
        (f"/runs/{run_id}/cancel", 405, "Method Not Allowed"),
        ("/?status=<b>stuck", 400, "status must be one of running, completed, failed"),
        ("/?compensation=yes", 400, "compensation must be one of"),
        ("/?id=order-1", 400, "id must be a whole number, such as 42, and it is 'order-1'"),
        (f"/?before={'9' * 5000}", 400, "before must be a whole number"),
        ("/?parent=²", 400, "parent must be a whole number"),
        (f"/runs/{run_id}?events=some", 400, "events must be one of all, steps, problems"),
        (f"/runs/{run_id}?keys={2**63 - 1}&after=999", 200, "No such events"),
        (f"/?name=%00%ff{'x' * 5000}", 200, "No run matches"),
    ]:
        response = client.get(url, follow_redirects=True)
        assert (response.status_code, message in text_of(response)) == (status, True), url

    form = form_of(client.get(f"/runs/{flow.wait_for_input().dispatch()}"))
    refused = client.post(f"/runs/{run_id}/cancel", data=form)
    assert refused.status_code == 409
    assert f"Nothing was changed Cannot cancel workflow {run_id}: it is completed" in text_of(refused)


def test_a_database_that_is_down_or_empty_is_named_without_its_password(lab):
    server = lab.server("mariadb")
    site = lab.site(server, migrate=False)
    get = create_app(site.queuety).test_client().get
    assert "The database is not set up" in text_of(get("/"))
    site.queuety.migrate()
    assert "hx-trigger" in get("/").text
    assert "hx-trigger" not in get("/" + link(get("/"), "Stop updating")).text

    server.kill()
    _, with_password = site.config(
        {"queuety_url": site.database_url.replace("root@", "root:hunter2@")}
    ).build()
    for response in (get("/"), get("/runs/1"), create_app(with_password).test_client().get("/")):
        assert response.status_code == 503
        assert "The database is not answering Cannot reach the database at" in text_of(response)
        assert "hunter2" not in response.text
    assert "hx-trigger" in get("/").text


def test_durations():
    lengths = [0.0124, 0.9999, 9.99, 59.6, 3605, 90_000]
    assert list(map(duration, lengths)) == ["12 ms", "1.0 s", "10 s", "1 min", "1 h", "1 d 1 h"]
