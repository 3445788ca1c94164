"""The overview, and the pages' truthfulness about legs, chains, failed items and searches."""

import html
import re

import pytest
from celery import Celery

from queuety_celery import Limit, PermanentError, Queuety
from queuety_celery.dashboard import create_app
from queuety_celery.testing import WorkflowKit
from tests.dashboard.test_finding import hidden, listed
from tests.dashboard.test_run_page import card
from tests.support.dashboards import form_of, step_states, text_of


@pytest.fixture
def client(desk):
    return create_app(desk.queuety).test_client()


def links(response, section):
    """Each link's text and address."""
    (part,) = re.findall(rf'(?s)<section class="card" id="{section}">(.*?)</section>', response.text)
    found = re.findall(r'(?s)<a [^>]*href="([^"]*)"[^>]*>(.*?)</a>', part)
    return {" ".join(re.sub("<[^>]*>", " ", text).split()): html.unescape(href) for href, text in found}


def raising(error):
    def handle(*arguments):
        raise error

    return handle


def test_the_overview_counts_what_needs_a_person_and_each_figure_leads_to_its_runs(desk, client):
    queuety, flow = desk.queuety, desk.flow
    assert "nothing needs a person" in text_of(client.get("/"))
    breaker = Limit("psp", opens_on=ConnectionError, opens_after=1)
    queuety.handler(name="call", limits=[breaker])(raising(ConnectionError()))
    queuety.handler(name="flaky", backoff=[60])(raising(KeyError()))
    doubtful = flow().then(desk.step("pay", raising(TimeoutError()))).compensate_with(desk.step("refund"))
    runs = {
        "1 with a step in doubt: decide whether to undo it": desk.settled(doubtful.compensate_on_failure()),
        "1 waiting, because the breaker “psp” is open": desk.settled(flow().then("call")),
        "1 stuck, because no worker has the handler “gone”": desk.settled(flow().then("gone")),
        "1 failing, and being tried again": desk.settled(flow().then("flaky")),
        "1 waiting at the gate “boss” of desk": desk.settled(flow().wait_for_approval(name="boss")),
        "1 ended with a signal that nothing took": (paid_twice := flow("ship").dispatch()),
    }
    queuety.signal(paid_twice, "paid")
    desk.settled(flow().wait_for_signal("no gate"))

    needs = links(page := client.get("/"), "needs")
    assert needs.keys() == {*runs, "1 failed"}
    assert {label: listed(client.get(needs[label])) for label in runs} == {
        label: [runs[label]] for label in runs
    }
    assert listed(client.get(links(page, "failures")["flaky"])) == [runs["1 failing, and being tried again"]]
    assert "ship" in links(page, "slowest")
    for period in ("hour", "day", "week"):
        chart = links(client.get(f"/?period={period}"), "chart")
        assert listed(client.get(chart["1 completed"])) == [paid_twice]
        assert len(listed(client.get(chart["7 started"]))) == 7
        (bar,) = (address for label, address in chart.items() if label.startswith("1 completed from"))
        assert listed(client.get(bar)) == [paid_twice]


@pytest.mark.all_databases
def test_work_that_has_nobody_to_do_it_is_the_first_thing_on_the_front_page(bench):
    run = bench.flow(bench.handler("pay", queue="payments")).dispatch()
    client = create_app(bench.queuety).test_client()

    text = text_of(page := client.get("/"))
    assert "No worker is running Jobs are due on the queue “payments”" in text
    assert "No relay is running" in text
    assert listed(client.get(links(page, "queues")["1"])) == [run]
    for trouble in ("worker_lost", "no_relay", "backing_off"):
        assert listed(client.get(f"/runs?trouble={trouble}")) == []


def test_schedules_that_are_behind_and_expired_signals_have_their_lists(desk, client):
    desk.queuety.set_schedule("slow", desk.flow().wait_for_signal("go"), every=60)
    desk.queuety.set_schedule("fine", desk.flow("a"), every=60)
    desk.queuety.signal_by_key("desk", "k", "paid", {"amount": 5}, hold_for=1)
    desk.skip(150)
    desk.settled(desk.flow("a").idempotency_key("k"))

    needs = links(client.get("/"), "needs")
    behind = text_of(client.get(needs["1 schedules behind"]))
    assert ("slow" in behind, "fine" in behind) == (True, False)
    assert 'paid for desk {"amount": 5}' in text_of(client.get(needs["1 held signals that reached no run"]))


def payouts(desk, **options):
    def pay(state):
        if state["item"] == "payee-7":
            raise PermanentError("the account is closed")

    def claw_back(state):
        if state["item"] == "payee-2":
            raise PermanentError("already spent")

    leg = (
        desk.queuety.workflow("payout")
        .then(desk.step("pay", pay))
        .compensate_with(desk.step("claw_back", claw_back))
    )
    flow = desk.flow("reserve", undoable=True).for_each("payees", leg, name="pay_all", **options)
    return flow.compensate_on_failure(), {"payees": [f"payee-{number}" for number in range(15)]}


def test_the_undoing_of_legs_is_one_record_in_order(desk, client):
    flow, _ = payouts(desk)
    desk.fail(desk.step("book"))
    run = desk.settled(flow.then("book", "book"), {"payees": ["payee-1", "payee-2"]})

    page = client.get(f"/runs/{run}")
    assert step_states(page) == ["undone", "undo_failed", "failed"]
    assert card(page, "compensation") == (
        f'Compensation 2 of 3 done pay in #{run + 2} payout "payee-2" claw_back failed '
        f'pay in #{run + 1} payout "payee-1" claw_back done reserve undo_reserve done'
    )
    assert re.search(
        r'compensation failed pay in #\d+ payout "payee-2".* completed reserve', card(page, "timeline")
    )


def test_a_child_that_was_undone_is_not_green(desk, client):
    child = desk.flow("pay", undoable=True, after=desk.queuety.workflow("child"))
    run = desk.settled(desk.flow().run_workflow("first", child).wait_for_approval())
    desk.cancel(run)

    page = client.get(f"/runs/{run}")
    assert step_states(page) == ["undone", "cancelled"]
    assert f"pay in #{run + 1} child undo_pay done" in card(page, "compensation")


def test_legs_are_named_by_item_failures_first_and_folded_in_the_list(desk, client):
    other = desk.settled(desk.flow("a"))
    run = desk.settled(*payouts(desk, mode="all_settled"))
    failed = run + 8

    page = client.get(f"/runs/{run}")
    assert card(page, "children").startswith(
        f'Children 1 failed 15 in all 14 completed #{failed} payout "payee-7"'
    )
    assert listed(client.get(links(page, "children")["1 failed"])) == [failed]
    assert f'leg #{failed} "payee-7" PermanentError' in card(page, "fan")
    assert listed(client.get("/runs")) == [other, run]
    assert "some of which match" in text_of(client.get("/runs?status=cancelled"))
    assert '"payee-14"' in text_of(client.get(f"/runs?parent={run}"))


def test_the_cause_at_the_end_of_a_chain_of_waits_is_shown_and_linked(desk, client):
    stuck = desk.settled(desk.flow().then("not_deployed"))
    gated = desk.settled(desk.flow().wait_for_approval(name="boss"))
    for end, words in (
        (stuck, "needs the handler “not_deployed”"),
        (gated, "Step “boss” waits for the signal"),
    ):
        middle = desk.settled(desk.flow().wait_for_workflow(end))
        page = client.get(f"/runs/{desk.settled(desk.flow().wait_for_workflow(middle))}")
        assert words in text_of(page)
        assert f'href="/runs/{end}"' in page.text
    assert desk.queuety.explain_workflow(gated + 2).cause == "handler_missing"


@pytest.mark.parametrize("how", ["reducer", "skip", "route"])
def test_failed_items_are_marked_and_named_however_the_run_went_on(desk, client, how):
    def pay(state, item, index):
        if item == "b":
            raise PermanentError("declined")

    flow, pay = desk.flow(), desk.step("pay", pay)
    if how == "reducer":
        reducer = desk.step("sum", {"all_results": 2})
        flow = flow.for_each("items", pay, name="all", mode="all_settled", reducer=reducer)
    else:
        flow = flow.for_each("items", pay, name="all")
    flow = flow.on_error(PermanentError, "after") if how == "route" else flow
    run = desk.settled(desk.flow("after", after=flow), {"items": ["a", "b", "c"]})
    if how == "skip":
        desk.queuety.skip_step(run)
    assert desk.finish(run).status == "completed"

    page = client.get(f"/runs/{run}")
    assert step_states(page)[0] in ("with_failures", "failed")
    assert 'branch 1 "b" PermanentError: declined' in card(page, "fan")
    assert '<span class="badge with_failures">completed' in client.get("/runs").text
    assert "1 failed branch" in text_of(client.get("/runs"))


def test_an_input_a_signal_and_a_limit_are_answered_on_their_pages(desk, client):
    desk.queuety.handler(name="ship", limits=[Limit("vans", concurrency=1)])(lambda state: None)
    desk.queuety.set_limit("vans", concurrency=0)
    flow = desk.flow().wait_for_input(result_key="address").wait_for_signal("paid", result_key="paid")
    url = f"/runs/{(run := desk.settled(flow.then('ship')))}"

    def send(name, **fields):
        page = client.get(url)
        assert f'action="{url}/{name}"' in page.text
        response = client.post(f"{url}/{name}", data={**form_of(page), **fields}, follow_redirects=True)
        desk.drain()
        return response

    assert "{oops</textarea>" in send("input", data="{oops").text
    send("input", data='{"city": "Oslo"}')
    assert 'name="signal" required maxlength="255" value="paid"' in client.get(url).text
    send("signal", signal="paid", data='{"amount": 5}')
    assert "See or change the limit" in text_of(client.get(url))
    form = {**form_of(client.get("/limits")), "name": "vans"}
    assert (
        client.post("/limits", data=form).status_code
        == client.post("/limits", data={**form, "rate": "x"}).status_code
        == 400
    )
    client.post("/limits", data={**form, "concurrency": "2"})
    assert desk.finish(run).state == {"address": {"city": "Oslo"}, "paid": {"amount": 5}}
    assert desk.status(run).status == "completed"


def test_the_page_after_an_action_has_no_button_even_once_it_updates(desk, client):
    run = desk.settled(desk.flow().wait_for_approval(name="one").wait_for_approval(name="two"))
    page = client.post(
        f"/runs/{run}/approve", data=form_of(client.get(f"/runs/{run}")), follow_redirects=True
    )
    updated = client.get(html.unescape(re.search('hx-get="([^"]*)"', page.text)[1]))
    assert ("<button" in page.text, "<button" in updated.text) == (False, False)
    assert "<button" in client.get(f"/runs/{run}").text


def test_an_upgrade_shows_what_differs_first(desk, client):
    run = desk.settled(desk.flow("pack", after=desk.flow().wait_for_approval(name="boss")))
    desk.queuety.register_workflow(
        desk.flow("post", after=desk.queuety.workflow("other").wait_for_approval(name="boss"))
    )
    assert f'action="/runs/{run}/upgrade"' in client.get(f"/runs/{run}").text

    preview = client.get(f"/runs/{run}/upgrade?template=other")
    assert "another workflow than “desk”. Step “pack” is removed. Step “post” is added." in text_of(preview)
    assert client.post(f"/runs/{run}/upgrade", data={**form_of(preview), "reason": "why"}).status_code == 303
    desk.queuety.approve_workflow(run)
    assert desk.finish(run).state["post"]


def test_an_old_preview_leaves_alone_a_run_that_was_approved_since(desk, client):
    flow = desk.flow().wait_for_approval(name="boss").wait_for_signal("paid")
    approved, untouched = desk.settled(flow), desk.settled(flow)
    preview = client.get(address := "/bulk/cancel?status=waiting_for_signal")
    desk.queuety.approve_workflow(approved)

    assert "Cancelled 1 of 2" in text_of(client.post(address, data=hidden(preview)))
    assert [desk.status(run).status for run in (approved, untouched)] == ["waiting_for_signal", "cancelled"]


def test_pause_upgrade_and_resume_work_on_all_that_match(desk, client):
    old = desk.flow().wait_for_signal("go", name="go")
    run = desk.settled(old)
    desk.queuety.register_workflow(desk.flow("added", after=old))
    for name, done in (("pause", "Paused"), ("upgrade", "Upgraded"), ("resume", "Resumed")):
        address = f"/bulk/{name}?name=desk"
        assert address in client.get("/runs?name=desk").text
        preview = client.get(address)
        assert ("Step “added” is added." in text_of(preview)) == (name == "upgrade")
        assert f"{done} 1 of 1" in text_of(client.post(address, data={**hidden(preview), "reason": "a fix"}))
    desk.queuety.signal(run, "go")
    assert desk.finish(run).state["added"]


def test_retry_is_offered_for_failed_runs_beyond_the_first_page(desk, client):
    desk.settled(desk.flow().then(desk.step("bad", raising(KeyError()))))
    desk.flow().wait_for_signal("go").dispatch_many([{}] * 51)
    assert "/bulk/retry?name=desk" in client.get("/runs?name=desk").text


def test_one_search_box_finds_an_id_a_key_a_name_a_field_and_an_error_that_is_being_retried(desk, client):
    desk.queuety.handler(name="flaky", backoff=[60])(raising(ConnectionError("the bank is down")))
    retried = desk.settled(desk.queuety.workflow("retried").then("flaky"))
    keyed = desk.settled(desk.flow("a").search_by("customer").idempotency_key("order-1"), {"customer": 7})

    def find(text):
        return client.get("/runs", query_string={"q": text}, follow_redirects=True)

    assert [listed(find(text)) for text in (" order-1 ", "order-", "desk", "customer=7")] == [[keyed]] * 4
    assert listed(find("bank is down")) == [retried]
    assert find(f"#{retried}").request.path == f"/runs/{retried}"
    assert "No run has that id, key" in text_of(find("nothing like it"))
    assert "Cancel and undo 0 runs?" in text_of(client.get("/bulk/cancel?error=bank"))
    assert "Pause 1 run?" in text_of(client.get("/bulk/pause?error=bank"))


def test_a_mistyped_search_keeps_its_form_and_gets_a_hint(desk, client):
    desk.settled(desk.flow("a").search_by("customer"))
    page = client.get("/runs?name=desk&created_after=yesterdy")
    assert (page.status_code, 'value="yesterdy"' in page.text, 'value="desk"' in page.text) == (
        400,
        True,
        True,
    )
    assert "Write it like 2030-01-31" in text_of(page)
    assert "fields to search by are: customer" in text_of(
        client.get("/runs?q=custmer=7", follow_redirects=True)
    )


def test_a_workflow_has_its_graph_beside_the_form_that_starts_it(desk, client):
    desk.queuety.register_workflow(desk.flow().then(desk.step("shop.reserve")).delay(60, name="nap"))
    page = client.get("/workflows")
    assert re.findall(r'<text class="name"[^>]*>([^<]*)', page.text) == ["reserve", "nap"]
    assert client.post("/workflows", data={**form_of(page), "key": "k"}).location == "/runs/1"


@pytest.mark.parametrize("address", ["/bulk/upgrade?name=desk", "/runs/1/upgrade?template=desk"])
def test_an_upgrade_never_goes_to_a_definition_that_was_not_previewed(desk, client, address):
    old = desk.flow().wait_for_signal("go", name="go")
    before = desk.status(desk.settled(old)).definition_hash
    desk.queuety.register_workflow(desk.flow("previewed", after=old))
    preview = client.get(address)
    form = {**(hidden if "bulk" in address else form_of)(preview), "reason": "a fix"}
    assert form["previewed"]
    form["previewed"] = before  # as after a deploy
    assert "has changed since the preview" in text_of(client.post(address, data=form))
    assert desk.status(1).definition_hash == before


def test_an_item_is_hidden_in_the_list_if_any_step_with_such_legs_hides_it():
    app = Celery("shop", set_as_current=False)
    app.conf.queuety_redact = ["cards"]
    with WorkflowKit(Queuety(app)) as kit:
        kit.queuety.handler(name="look")(lambda state: None)
        leg = kit.queuety.workflow("leg").then("look")
        flow = kit.queuety.workflow("flow").for_each("shops", leg, name="a").for_each("cards", leg, name="b")
        kit.run(flow, {"shops": ["north"], "cards": ["41111111"]})
        page = create_app(kit.queuety).test_client().get("/runs?name=leg")
    assert (len(listed(page)), "41111111" in page.text) == (2, False)
