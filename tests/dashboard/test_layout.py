"""Every page in Chromium, from a phone's width up: nothing overflows, and no name is cut."""

import threading

import pytest
from werkzeug.serving import make_server

from queuety_celery import Limit, PermanentError
from queuety_celery.dashboard import create_app
from tests.support.browser import chromium

pytestmark = pytest.mark.slow

NAME = "payments.settlement_of_cross_border_marketplace_payouts_" + "W" * 60
# What reaches past the window, has to be scrolled to sideways, or is clipped in the graph.
OVERFLOWING = """() => [...document.querySelectorAll("body, body *")].filter(element => {
    const box = element.getBoundingClientRect();
    if (!box.width || !element.checkVisibility()) return false;
    if (element.matches("svg svg > text"))
        return element.getBBox().x + element.getBBox().width > element.parentNode.width.baseVal.value + 1;
    const scrolls = element.matches(".card, pre") && element.scrollWidth > element.clientWidth + 1;
    return scrolls || box.left < -1 || box.right > document.documentElement.clientWidth + 1;
}).map(element => element.outerHTML.slice(0, 100))"""


@pytest.fixture
def pages(desk):
    queuety = desk.queuety

    @queuety.handler(name="pay")
    def pay(state, item, index):
        if index % 3 == 0:
            raise PermanentError(f"The bank declined {'x' * 120}")

    @queuety.handler(name="write")
    def write(state):
        yield from ["word " * 30, "y" * 200]

    child = desk.flow("check", after=queuety.workflow(NAME)).wait_for_approval(name=NAME)
    flow = desk.flow("reserve", undoable=True, after=queuety.workflow(NAME)).then("write")
    flow = flow.for_each("orders", "pay", mode="all_settled", name="pay_each")
    for number in range(4):
        flow = flow.wait_for_signal("go", name=f"wait_{number}", timeout=1, on_timeout="child")
    flow = flow.run_workflow("child", child).idempotency_key("k" * 150)
    parent = desk.settled(flow, {"orders": [{"id": n} for n in range(7)], "z" * 100: "z" * 300})
    queuety.update_state(parent, {"z" * 100: 1}, reason="The customer phoned " + "r" * 100)
    desk.skip(2)
    queuety.put_artifact(parent, NAME, {"total": 1}, metadata={"pages": 2})
    queuety.signal(parent, NAME, {"order": 7})
    order = desk.flow("pack", "ship", undoable=True)
    desk.fail("ship", PermanentError("e" * 300))
    failed = desk.settled(order)
    desk.settled(desk.flow("limited").with_limit(Limit(NAME, concurrency=3, per="customer")), {"customer": 1})
    runs = [f"/runs/{run}" for run in (parent, parent + 1, failed)]
    queuety.register_workflow(flow)
    others = ["/runs", "/workflows", f"/runs/{failed}/upgrade?template={NAME}", "/runs?where=x"]
    return ["/", "/limits", "/runs/999", *runs, *others, "/?status=failed", "/bulk/cancel?status=failed"]


@pytest.fixture
def address(desk, pages):
    server = make_server("127.0.0.1", 0, create_app(desk.queuety, authenticate=lambda environ: "ada"))
    thread = threading.Thread(target=server.serve_forever)
    thread.start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()
    thread.join()
    server.server_close()


def test_nothing_overflows_and_long_names_are_whole(pages, address):
    with chromium() as browser:
        page = browser.new_page(base_url=address)
        for path in pages:
            assert page.goto(path).status == {"/runs/999": 404, "/runs?where=x": 400}.get(path, 200)
            for width in (390, 768, 1280):
                page.set_viewport_size({"width": width, "height": 844})
                assert page.evaluate(OVERFLOWING) == [], (path, width)
                for details in page.locator("details").all():
                    details.evaluate("details => details.open = true")
                    assert page.evaluate(OVERFLOWING) == [], (path, width)
                page.locator("details").evaluate_all("all => all.forEach(details => details.open = false)")
        page.goto(pages[3])
        assert NAME in page.locator("h1").inner_text()
        assert "".join(page.locator(".graph text").all_text_contents()).count(NAME) == 2
