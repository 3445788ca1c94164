"""``queuety dashboard`` in Chromium, over a real database and worker."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.app.markup import MARKUP, raise_markup, return_markup
from tests.app.order import charge, order_saga, ship
from tests.support.browser import address_of, chromium, start_dashboard, token_of
from tests.support.lab import Lab
from tests.support.waiting import wait_for

pytestmark = pytest.mark.databases("mariadb")

FLOWER = "http://127.0.0.1:5555"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_site(session_lab):
    """This file's own, because the overview would report the stuck runs that other files leave."""
    with Lab(parent=session_lab) as lab:
        site = lab.site("mariadb")
        site.start_worker("--concurrency=2")
        yield lambda database: site


@pytest.fixture(scope="module")
def served(browser, shared_site):
    process = start_dashboard(shared_site("mariadb"), f"--flower-url={FLOWER}/", "--url-prefix=ops")
    yield address_of(process), token_of(process)
    process.kill()


@pytest.fixture
def dashboard(served):
    return served[0]


@pytest.fixture
def page(browser, dashboard, served):
    """Fails the test if a page breaks its own policy, opens a dialog or asks another server for anything."""
    with browser.new_context(base_url=f"{dashboard}/") as context:
        context.request.get(f"{dashboard}/?token={served[1]}")  # which sets its cookie
        complaints = []
        context.on(
            "console",
            lambda line: re.search("status of 4|Error Code 408", line.text) or complaints.append(line.text),
        )
        context.on("dialog", lambda dialog: complaints.append(dialog.message))
        context.on("request", lambda sent: sent.url.startswith(dashboard) or complaints.append(sent.url))
        yield context.new_page()
    assert complaints == []


def press(page, label):
    if (again := page.get_by_role("link", name="Show the buttons again")).count():
        again.click()
    with page.expect_navigation():
        page.get_by_role("button", name=label, exact=True).click()


def search(page, text):
    page.get_by_label("Search runs").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")


def update(page):
    """Lets the time between two updates pass, on a page whose clock is the test's."""
    with page.expect_response(lambda response: response.request.resource_type == "xhr"):
        page.clock.run_for(5000)


def confirm(page, label, run_id):
    if (again := page.get_by_role("link", name="Show the buttons again")).count():
        again.click()
    page.get_by_text(f"{label}…").click()
    press(page, f"{label} run {run_id}")


def step_states(page):
    return page.locator(".graph .state").all_text_contents()


def operators_events(site, run_id):
    return [event.kind for event in site.queuety.workflow_timeline(run_id) if event.actor == "dashboard"]


def test_a_failed_order_is_found_by_its_key_explained_and_retried(site, page):
    site.faults.inject("charge")
    run_id = order_saga(site.queuety).idempotency_key("order 1234 é").dispatch()
    site.finish(run_id)

    page.goto("")
    expect(page.locator("#health")).to_contain_text("Work is moving")
    expect(page.locator("#failures")).to_contain_text("ServiceDown")
    search(page, "order 1234 é")
    expect(page.locator(".counts .failed")).to_have_text("1 failed")
    page.get_by_role("link", name=f"#{run_id}").click()

    expect(page.locator(".diagnosis h2")).to_have_text("Failed at step “charge”")
    expect(page.locator(".diagnosis .error")).to_have_text("ServiceDown: charge is down")
    page.locator(".diagnosis summary").click()
    expect(page.locator(".diagnosis .traceback pre")).to_contain_text(
        "in raise_if_injected", use_inner_text=True
    )
    assert step_states(page) == ["completed", "failed", "pending"]
    colours = page.locator(".step .box").evaluate_all("boxes => boxes.map(box => getComputedStyle(box).fill)")
    assert len(set(colours)) == 3
    tasks = [event.task_id for event in site.queuety.workflow_timeline(run_id) if event.task_id]
    links = [link.get_attribute("href") for link in page.locator("#timeline a.task").all()]
    assert links == [f"{FLOWER}/task/{task}" for task in tasks]
    assert len(links) == 4

    site.faults.mend()
    press(page, "Retry")
    assert site.finish(run_id).status == "completed"
    page.reload()
    assert step_states(page) == ["completed"] * 3
    expect(page.locator("#timeline tr", has_text="retried")).to_contain_text("by dashboard")


@pytest.mark.slow
def test_pause_resume_cancel_and_retry_a_compensation(site, page):
    site.faults.inject("refund", permanent=True)
    run_id = order_saga(site.queuety).delay(days=1, name="cool_off").dispatch()
    site.wait_for_status(run_id, wait_type="delay")
    page.goto("")
    search(page, f"#{run_id}")
    expect(page.locator(".diagnosis h2")).to_have_text("Sleeping at step “cool_off”")

    press(page, "Pause")
    assert step_states(page)[-1] == site.status(run_id).status == "paused"
    press(page, "Resume")
    confirm(page, "Cancel", run_id)
    assert site.finish(run_id).compensation == "failed"
    page.goto("")
    page.get_by_text("with a compensation that has failed").click()
    page.get_by_role("link", name=f"#{run_id}", exact=True).click()
    expect(page.locator(".diagnosis .error")).to_contain_text("refund was refused")
    expect(page.locator("#compensation header")).to_contain_text("3 of 4 done")
    assert step_states(page) == ["undone", "undo failed", "undone", "cancelled"]

    site.faults.mend()
    press(page, "Retry compensation")
    assert site.finish(run_id).compensation == "completed"
    assert operators_events(site, run_id) == ["paused", "resumed", "cancelled", "compensation_retried"]


def test_an_old_page_cannot_approve_the_next_gate(site, page):
    flow = site.queuety.workflow("payout").wait_for_approval(name="manager").then(charge)
    run_id = flow.wait_for_approval(name="director").then(ship).dispatch()
    site.wait_for_status(run_id, status="waiting_for_signal")
    old_page = page.context.new_page()
    for tab in (old_page, page):
        tab.goto(f"runs/{run_id}")

    press(page, "Approve")
    site.wait_for_status(run_id, status="waiting_for_signal", current_step_name="director")
    press(old_page, "Approve")
    expect(old_page.get_by_role("alert")).to_contain_text("no longer waiting where that page showed it")
    old_page.get_by_text(f"Back to run {run_id}").click()
    expect(old_page.locator(".diagnosis h2")).to_have_text("Waiting for approval at step “director”")

    old_page.get_by_label("Comment").fill("over the budget")
    confirm(old_page, "Reject", run_id)
    expect(old_page.locator("#timeline")).to_contain_text("over the budget")
    assert site.finish(run_id).error.startswith("Rejected: step 'director'")
    assert operators_events(site, run_id).count("signal_received") == 2


def test_a_second_click_answers_no_second_gate_however_late_it_comes(site, page):
    flow = site.queuety.workflow("payout").wait_for_approval(name="clerk").wait_for_approval(name="director")
    run_id = flow.then(charge).dispatch()
    page.clock.install()
    page.goto(f"runs/{run_id}")
    page.get_by_label("Comment").fill("second pair of eyes")
    page.keyboard.press("Enter")
    box = page.get_by_role("button", name="Approve").bounding_box()
    press(page, "Approve")
    update(page)
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    expect(page.locator("#timeline")).to_contain_text("second pair of eyes")
    expect(page.get_by_role("button")).to_have_count(0)
    assert operators_events(site, run_id).count("signal_received") == 1
    press(page, "Approve")
    assert site.finish(run_id).status == "completed"


def test_a_page_updates_in_place_and_keeps_what_is_open_or_typed(site, page):
    site.faults.inject("charge")
    flow = site.queuety.workflow("payout").then(charge).on_error(Exception, "clerk")
    run_id = flow.wait_for_approval(name="clerk").wait_for_approval(name="director").dispatch()
    site.wait_for_status(run_id, current_step_name="clerk")
    page.clock.install()
    page.goto(f"runs/{run_id}")
    with page.expect_navigation():
        page.get_by_role("link", name="Problems").click()
    page.locator("#timeline .traceback summary").first.click()
    page.get_by_label("Comment").fill("half a thought")
    page.get_by_label("Comment").blur()

    site.queuety.approve_workflow(run_id, gate="clerk")
    update(page)
    expect(page.locator(".diagnosis h2")).to_have_text("Waiting for approval at step “director”")
    expect(page.locator("#timeline .traceback pre").first).to_be_visible()
    expect(page.get_by_label("Comment")).to_have_value("half a thought")

    page.route("**/runs/**", lambda route: route.fulfill(status=408), times=1)
    update(page)
    expect(page.get_by_role("alert")).to_contain_text("out of date")
    update(page)
    expect(page.get_by_role("alert")).to_have_count(0)
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("no longer waiting where that page showed it")


def test_on_a_phone_the_results_begin_on_the_first_screen(site, page):
    run_id = site.queuety.workflow("by phone").wait_for_approval().dispatch()
    page.set_viewport_size({"width": 390, "height": 664})
    page.goto("")
    search(page, "by phone")
    expect(page.get_by_role("link", name=f"#{run_id}")).to_be_in_viewport()


@pytest.mark.slow
def test_a_mistake_in_a_form_keeps_what_was_typed(site, page):
    run_id = site.queuety.workflow("payout").wait_for_approval().dispatch({"amount": 1})
    page.goto(f"runs/{run_id}")
    page.get_by_text("Change the state…").click()
    typed = '{\n  "amount": 5,\n  "note": "</textarea>"'
    page.get_by_label("Values to set").fill(typed)
    page.get_by_role("textbox", name="Reason").fill("wrong amount")
    press(page, f"Change the state of run {run_id}")
    expect(page.get_by_role("alert")).to_contain_text("is not valid JSON")
    expect(page.get_by_label("Values to set")).to_have_value(typed)
    page.get_by_label("Values to set").fill(typed + "}")
    press(page, f"Change the state of run {run_id}")
    assert site.status(run_id).state == {"amount": 5, "note": "</textarea>"}


@pytest.mark.slow
def test_markup_stays_text_everywhere(site, page):
    def shows(*texts):
        assert page.locator("main img, body script").count() == 0
        for selector, text in texts:
            assert text in page.locator(selector).first.text_content()

    site.gates.hold("raise_markup")
    name, key = f"name {MARKUP}", f"key {MARKUP}"
    child = site.queuety.workflow(f"child {MARKUP}").then(return_markup, f"inner {MARKUP}")
    flow = site.queuety.workflow(name).version(MARKUP).idempotency_key(key).compensate_on_failure()
    flow = flow.run_workflow(f"first {MARKUP}", child).compensate_with(return_markup)
    run_id = flow.wait_for_signal(MARKUP).then(raise_markup, f"last {MARKUP}").dispatch()
    site.wait_for_status(run_id, status="waiting_for_signal")
    page.goto(f"runs/{run_id}")
    shows(("h1", name), (".facts", key), (".diagnosis", MARKUP), ("#children", f"child {MARKUP}"))
    shows(("#state", f"output {MARKUP}"), ("#state", r"\ud800\u202e\u001b"), (".step", f"first {MARKUP}"))
    assert name in page.title()

    site.queuety.signal(run_id, MARKUP)
    wait_for(lambda: site.status(run_id).progress)
    page.reload()
    shows(("#jobs", f"last {MARKUP}"), ("#jobs pre", "<script>"), (".diagnosis h2", "is running"))

    site.gates.release_all()
    site.finish(run_id)
    page.reload()
    shows((".diagnosis .error", rf"error {MARKUP} \ud800"), ("#compensation", f"returns {MARKUP}"))
    shows(("#timeline .traceback", f"error {MARKUP}"))
    with page.expect_navigation() as opened:
        page.locator("#state").get_by_text("Show all").click()
    assert json.loads(opened.value.text()) == MARKUP * 200
    assert page.locator("img").count() == 0

    page.goto("")
    shows(("#failures", name))
    search(page, name)
    expect(page.get_by_label("Search runs")).to_have_value(name)
    shows((".runs tbody", name), (".runs .error", "<img src=x"))
