"""The shapes in which Celery hangs or contradicts its documentation. A durable canvas follows the latter."""

import pytest
from celery import chain, chord, group

from tests.canvas.conftest import Declined


def test_a_group_in_a_header_keeps_its_order(shop):
    a, b, c, body = map(shop.echo, "abcz")

    shop.ended(chord([group(a.s(), b.s()), group([]), c.s()], body.s()))

    assert shop.seen[-1] == ("z", ["a", "b", "c"])


def test_a_chain_hands_its_arguments_to_a_group_or_a_chord_at_its_start(shop):
    a, body = shop.echo("a"), shop.echo("z")

    for first in (group(a.s(), a.s()), chord([a.s(), a.s()], body.si())):
        shop.durable(chain(first)).delay(1, extra=2).get()

    assert [call for call in shop.seen if call[0] == "a"] == [("a", 1, {"extra": 2})] * 4


def test_an_empty_body_waits_for_its_header(shop):
    shop.broken = {"a"}

    with pytest.raises(Declined):
        shop.ended(chord([shop.echo("a").s()], group([]))).get()


def test_a_task_after_chunks_or_after_a_group_as_body_runs_once(shop):
    a, body = shop.echo("a"), shop.echo("z")

    shop.ended(a.chunks([(1,), (2,), (3,)], 2) | body.s())
    shop.ended(chord([chord([a.s()], group(a.s(), a.s()))], body.s()))

    assert [call for call in shop.seen if call[0] == "z"] == [("z", [["a", "a"], ["a"]]), ("z", [["a", "a"]])]


@pytest.mark.filterwarnings("ignore:task_allow_error_cb_on_chord_header")
@pytest.mark.parametrize("shape", ["inner chain", "chord as body", "replaced by a chord"])
def test_no_errback_is_lost(shop, shape):
    a, bad, errback = shop.echo("a"), shop.echo("bad"), shop.echo("errback").si()
    shop.broken = {"bad"}

    @shop.task(bind=True)
    def plan(self):
        return self.replace(chord([bad.s()], a.s()))

    shop.ended(
        {
            "inner chain": lambda: chain(chain(a.s(), bad.s()).on_error(errback)),
            "chord as body": lambda: chord([bad.s()], chord([a.s()], a.s())).on_error(errback),
            "replaced by a chord": lambda: plan.s().on_error(errback) | a.s(),
        }[shape]()
    )

    assert shop.called.count("errback") == 1
