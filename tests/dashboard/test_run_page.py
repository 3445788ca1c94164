"""What a run's page says about fan-outs, what the run keeps, its graph and its mending."""

import html
import re

import pytest
from celery import Celery
from cryptography.fernet import Fernet

from queuety_celery import END, PermanentError, Queuety, step_context
from queuety_celery.dashboard import create_app
from queuety_celery.inspection import fan_outs
from queuety_celery.store.queries import blobs
from queuety_celery.testing import WorkflowKit
from tests.app.fanning import shout
from tests.app.streaming import dictate_and_join
from tests.support.dashboards import link, step_states, text_of

BAD = [3, 77, 150, 151, 300, 420, 499]
ORDERS = {"orders": [f"order-{number}" for number in range(500)]}


def page_of(kit, run_id, query=""):
    response = create_app(kit.queuety).test_client().get(f"/runs/{run_id}{query}")
    assert response.status_code == 200
    return response


def card(response, name):
    (found,) = re.findall(rf'(?s)<section class="card" id="{name}[-\d]*">(.*?)</section>', response.text)
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", found)).split())


def arrows(response):
    """Whether each was taken: those straight down, and the others by their label."""
    found = re.findall(
        r'<path class="arrow (\w*)"[^>]*>\s*(?:<text class="why"[^>]*>([^<]*))?', response.text
    )
    return [bool(taken) for taken, why in found if not why], {why: bool(taken) for taken, why in found if why}


def inner_states(response):
    return re.findall(r'<svg class="inner (\w*)"', response.text)


def paying(kit, bad=BAD, error=PermanentError, **options):
    def pay(state, item, index):
        if index in bad:
            raise error(f"declined {index}")
        return {"paid": item}

    kit.queuety.handler(name="pay", **options)(pay)
    return kit.queuety.workflow("payouts")


def names_each_failure(text, bad=BAD):
    return re.findall(r'branch (\d+) "order-(\d+)" \w+: declined (\d+)', text) == [(str(n),) * 3 for n in bad]


@pytest.mark.slow
def test_all_settled_names_its_failures_during_and_after(desk):
    during = []
    flow = paying(desk).for_each("orders", "pay", mode="all_settled", name="pay", reducer=desk.step("sum"))
    desk.during("sum", lambda run: during.append(page_of(desk, run)))
    after = page_of(desk, desk.settled(flow, ORDERS))
    for page in (*during, after):
        assert "500 in all 493 succeeded 7 failed" in card(page, "fan")
        assert names_each_failure(card(page, "fan"))
        assert "493 of 500" in card(page, "steps")
    assert [step_states(page) for page in (*during, after)] == [["running"], ["with_failures"]]
    assert 'class="diagnosis waiting"' in after.text


@pytest.mark.slow
def test_all_names_the_items_that_are_being_retried_and_those_cut_off(desk):
    flow = paying(desk, error=ConnectionError, max_attempts=2, backoff=[3600]).for_each(
        "orders", "pay", name="pay"
    )
    run = desk.settled(flow, ORDERS)
    during = card(page_of(desk, run), "fan")
    assert "500 in all 493 succeeded 7 to go The last attempt failed for 7 of those to go" in during
    assert names_each_failure(during)

    assert desk.finish(run).status == "failed"
    after = card(page_of(desk, run), "fan")
    assert "493 succeeded 1 failed 6 unfinished" in after
    assert sorted(map(int, re.findall(r'"order-(\d+)"', after))) == BAD

    desk.replace("pay", lambda state, item, index: None)
    desk.queuety.retry_workflow(run)
    desk.finish(run)
    page = page_of(desk, run)
    assert "500 of 500" in card(page, "steps")
    assert step_states(page) == ["completed"]
    assert 'id="fan-' not in page.text


@pytest.mark.parametrize("options", [{"keep_results": False}, {"batch_size": 10}, {"result_key": "paid"}])
@pytest.mark.parametrize("is_over", [False, True])
@pytest.mark.slow
def test_failures_are_paged(desk, options, is_over):
    flow = paying(desk, range(45)).for_each(
        "orders", "pay", mode="all_settled", reducer=desk.step("sum"), **options
    )
    if not is_over:
        desk.fail("sum")
    run, query, text = desk.settled(flow, {"orders": ORDERS["orders"][:50]}), "?", ""
    while query:
        text += card(page := page_of(desk, run, query), "fan")
        query = link(page, "Next failures")
    assert names_each_failure(text, range(45))
    assert "41 to 45 of 45" in text
    assert "Show the failures" in text_of(page_of(desk, run, f"?fan=0&failures={2**63 - 1}"))


def test_a_long_result_is_counted_without_being_read(desk, monkeypatch):
    flow = paying(desk, [3]).for_each("orders", "pay", mode="all_settled")
    run = desk.settled(flow, {"orders": ORDERS["orders"][:100]})
    monkeypatch.setattr(fan_outs, "_BYTES_READ_UNASKED", 1000)
    with monkeypatch.context() as patch:
        patch.setattr(blobs, "read", None)
        page = page_of(desk, run)
    assert card(page, "fan").endswith("100 in all 99 succeeded 1 failed Show the failures")
    assert names_each_failure(card(page_of(desk, run, link(page, "Show the failures")), "fan"), [3])


def test_an_encrypted_result_is_counted_and_listed():
    app = Celery("sealed", set_as_current=False)
    app.conf.queuety_encryption_keys = [Fernet.generate_key().decode()]
    with WorkflowKit(Queuety(app)) as kit:
        flow = paying(kit, [3]).for_each("orders", "pay", mode="all_settled")
        said = card(page_of(kit, kit.run(flow, {"orders": ORDERS["orders"][:100]}).workflow_id), "fan")
    assert "99 succeeded 1 failed" in said
    assert names_each_failure(said, [3])


def test_a_reducer_that_replaces_the_tally_hides_no_failure(desk):
    reducer = desk.step("sum", {"paid": 4})
    flow = paying(desk, [3]).for_each("orders", "pay", mode="all_settled", result_key="paid", reducer=reducer)
    page = page_of(desk, desk.settled(flow, {"orders": ORDERS["orders"][:5]}))
    assert "4 succeeded 1 failed" in card(page, "fan")
    assert names_each_failure(card(page, "fan"), [3])


@pytest.mark.all_databases
@pytest.mark.slow
def test_what_a_run_keeps_is_shown_and_paged(site):
    queuety, words = site.queuety, [f"w{number} " for number in range(205)]
    site.faults.inject("bad", permanent=True)
    flow = queuety.workflow("report").then(dictate_and_join, "write")
    flow = flow.for_each("items", shout, mode="all_settled").wait_for_signal("go", name="gate")
    run = flow.for_each("items", shout, name="again").dispatch({"words": words, "items": ["bad"]})
    site.wait_for_status(run, wait_type="signal")
    queuety.put_artifact(run, "a long one", long := "".join(str(n**7) for n in range(2000)), "text")
    for number in range(20):
        queuety.put_artifact(run, f"page {number:02}", {"n": number}, metadata={"by": "me"})
    for number in range(11):
        queuety.signal(run, "og", long if number == 9 else {"n": number})

    page = page_of(site, run)
    assert long not in page.text
    assert '0 succeeded 1 failed branch 0 "bad"' in card(page, "fan")
    assert 'items ["bad"]' in card(page, "payload")
    whole = re.search(r'href="([^"]+)">Payload as JSON', page.text)[1]
    assert create_app(queuety).test_client().get(whole).json == {"words": words, "items": ["bad"]}
    assert card(page, "stream").endswith(f"6 to 205 Earlier chunks {''.join(words[5:-1])}w204")
    assert card(page_of(site, run, link(page, "Earlier chunks")), "stream").endswith("chunks w0 w1 w2 w3 w4")
    assert 'page 00 json {"n": 0} {"by": "me"}' in card(page, "artifacts")
    assert long in page_of(site, run, link(page, "Show its content")).text
    assert "page 19" in card(page_of(site, run, link(page, "Next artifacts")), "artifacts")
    assert 'og not awaited No step waits for this name. {"n": 10}' in card(page, "signals")
    assert "too long to show" in card(page, "signals")
    assert '{"n": 0}' in card(page_of(site, run, link(page, "Older signals")), "signals")

    queuety.signal(run, "go")
    assert site.finish(run).status == "failed"
    assert '1 in all 0 succeeded 1 failed branch 0 "bad"' in card(page_of(site, run), "fan-3")


def test_a_long_chunk_is_cut_until_it_is_asked_for(desk):
    long = "".join(str(number**7) for number in range(2000))

    @desk.queuety.handler(name="write")
    def write(state):
        yield from ["first", long]

    page = page_of(desk, run := desk.settled(desk.queuety.workflow("flow").then("write")))
    assert long[-100:] in card(page, "stream")
    assert long not in page.text
    assert long in page_of(desk, run, link(page, "Show these whole")).text


def test_each_unused_signal_says_what_will_become_of_it(desk):
    flow = desk.queuety.workflow("flow").wait_for_signal("first", name="one")
    flow = flow.wait_for_signal("paid", correlation_key="order", name="two")
    run = desk.settled(flow.wait_for_signal("later", name="three"), {"order": 7})
    for name in ("first", "first", "paid", "later"):
        desk.queuety.signal(run, name, {"n": 1})
        desk.drain()
    said = card(page_of(desk, run), "signals")
    assert "first not awaited The run is past step “one”" in said
    assert "paid not awaited Step “two” waits for other data" in said
    assert "later kept It is kept for step “three”" in said
    desk.queuety.cancel_workflow(run)
    assert card(page_of(desk, run), "signals").count("The run ended without it") == 3


def test_the_payload_stays_as_it_was_given(desk):
    run = desk.settled(desk.flow("a").wait_for_input(), {"last": "nothing"})
    assert card(page_of(desk, run), "payload").endswith('last "nothing"')
    fork = card(page_of(desk, desk.queuety.fork_workflow(run)), "payload")
    assert fork.startswith("State at the fork")
    assert 'last "a"' in fork


def test_a_debounced_run_shows_its_last_payload(desk):
    flow = desk.flow("a").debounce("who", seconds=5)
    run, _ = (flow.dispatch({"who": 1, "n": number}) for number in (1, 2))
    desk.finish(run)
    assert card(page_of(desk, run), "payload").endswith("who 1 n 2")


def test_failed_legs_are_named(desk):
    leg = desk.queuety.workflow("leg").then(desk.step("book", lambda state: {"n": 1 / state["item"]}))
    flow = desk.queuety.workflow("flow").for_each("items", leg, mode="all_settled")
    page = page_of(desk, desk.settled(flow, {"items": [2, 0]}))
    assert "1 succeeded 1 failed leg #3 0 ZeroDivisionError" in card(page, "fan")
    assert inner_states(page) == [""]


def test_redaction_covers_every_part():
    app = Celery("hidden", set_as_current=False)
    app.conf.queuety_redact = ["card*"]
    queuety, secret = Queuety(app), {"card": "4111-x"}

    @queuety.handler(name="pay")
    def pay(state, item, index):
        raise PermanentError("declined")

    @queuety.handler(name="keep")
    def keep(state):
        step_context().put_artifact("cards", "4111-x")
        step_context().put_artifact("receipt", secret, metadata=secret)

    with WorkflowKit(queuety) as kit:
        flow = queuety.workflow("flow").then("keep").for_each("items", "pay", mode="all_settled")
        flow = flow.for_each("cards", "pay")
        run = kit.run(flow, {**secret, "items": [secret], "cards": ["4111-x"]}).workflow_id
        queuety.signal(run, "stray", secret)
        queuety.update_state(run, {"card": "4111-xx"})
        for query in ("", "?artifact=cards", "/outputs/1"):
            assert "4111-x" not in page_of(kit, run, query).text
        page = page_of(kit, run)
    for name in ("fan-1", "fan-2", "signals", "artifacts", "payload", "timeline"):
        assert "[redacted]" in card(page, name)


def test_a_childs_steps_have_their_own_states(desk):
    child = desk.flow("b", after=desk.flow("a").wait_for_signal("go"))
    run = desk.settled(desk.queuety.workflow("parent").run_workflow("one", child).run_workflow("two", child))
    assert inner_states(page_of(desk, run)) == ["completed", "waiting", "pending", "", "", ""]
    desk.fail("b")
    desk.queuety.signal(run + 1, "go")
    desk.drain()
    assert inner_states(page_of(desk, run)) == ["completed", "completed", "failed", "", "", ""]


def test_a_long_child_is_drawn_around_its_step(desk):
    child = desk.flow(*"ijklmnop", after=desk.flow(*"abcdefgh").wait_for_signal("go", name="gate"))
    page = page_of(desk, desk.settled(desk.queuety.workflow("parent").run_workflow("one", child)))
    assert "6 earlier g completed h completed gate waiting i pending j pending and 6 more" in text_of(page)


def test_a_run_without_a_child_never_speaks_of_one(desk):
    pages = []
    desk.during("b", lambda run: (desk.queuety.cancel_workflow(run), pages.append(page_of(desk, run))))
    desk.during("undo_a", lambda run: pages.append(page_of(desk, run)))
    desk.settled(desk.flow("a", "b", undoable=True))
    assert ["child" in text_of(page).lower() for page in pages] == [False, False]


@pytest.mark.parametrize("target", ["a", END])
def test_a_time_out_arrow_is_drawn_only_where_it_applies(desk, target):
    flow = desk.flow(
        "a", after=desk.queuety.workflow("flow").wait_for_signal("go", timeout=5, on_timeout=target)
    )
    answered, late = desk.settled(flow), desk.settled(flow)
    assert arrows(page_of(desk, answered)) == ([False, False], {"timeout": False})
    desk.queuety.signal(answered, "go")
    desk.skip(10)
    assert arrows(page_of(desk, answered)) == ([True, True], {})
    assert arrows(page_of(desk, late)) == ([False, target == "a"], {"timeout": True})


def test_an_error_route_is_taken_only_by_a_failure(desk):
    flow = desk.flow("b", after=desk.flow("a").on_error(Exception, "b"))
    straight, jumps = arrows(page_of(desk, desk.settled(flow)))
    assert (straight, list(jumps.values())) == ([True, True], [False])
    desk.fail("a")
    straight, jumps = arrows(page_of(desk, desk.settled(flow)))
    assert (straight, list(jumps.values())) == ([False, True], [True])


def test_the_timeline_tells_who_mended_what_and_why(desk):
    queuety = desk.queuety
    desk.fail(desk.step("c"), PermanentError("no such account"))
    old = desk.flow("a").parallel([desk.step("x", {"x": 1}), desk.step("y")], "both")
    old = old.for_each("items", desk.step("each"), name="each")
    run = desk.settled(
        desk.flow("b", "c", "d", after=old).version("1"), {"iban": "DE1", "items": [1], "z": 0}
    )
    queuety.update_state(run, {"iban": "DE2"}, remove=["z"], reason="a <typo>")
    queuety.upgrade_workflow(run, desk.flow("a", "b", "c", "d").version("2"), reason="the fix")
    queuety.skip_step(run, {"last": "by hand"}, reason="paid by phone")
    desk.drain()

    page = page_of(desk, run, "?events=all")
    (actor,) = {event.actor for event in queuety.workflow_timeline(run) if event.before is not None}
    said, who = card(page, "timeline"), re.escape(actor)
    assert re.search(
        rf'state updated c a <typo> by {who} Removed z Before iban "DE1" z 0 After iban "DE2"', said
    )
    assert re.search(
        rf'upgraded c the fix by {who} Before definition_hash "\w+" definition_version "1"', said
    )
    assert re.search(rf'step skipped c paid by phone by {who} .* Before last "b" After last "by hand"', said)
    assert "step completed both" in said
    assert step_states(page) == ["completed", "completed", "skipped", "completed"]
    assert arrows(page)[1] == {}
