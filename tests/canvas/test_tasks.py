"""What a task can do while it runs: retry, replace itself, be ignored, and have hooks and errbacks."""

import pytest
from celery import Task, chord, exceptions, group, signals

from queuety_celery import DefinitionError
from tests.canvas.conftest import Declined


def paying(shop, paid):
    @shop.task(bind=True, max_retries=1)
    def pay(self, remaining):
        paid.append(remaining[0])
        if rest := remaining[1:]:
            raise self.retry(kwargs={"remaining": rest}, max_retries=10)

    return pay


def test_retry_takes_new_arguments_and_its_own_limit(shop):
    paid = []

    assert shop.ended(paying(shop, paid).s(remaining=list("abcdef"))).successful()
    assert paid == list("abcdef")


@pytest.mark.parametrize("as_branch", [False, True])
def test_the_arguments_of_the_last_retry_outlast_a_failure(shop, as_branch):
    paid = []
    payout = paying(shop, paid).s(remaining=["ann", "b" * 600])
    run = shop.durable(group([payout]) if as_branch else payout).delay().workflow_id
    shop.drain()
    shop.broken = {"pay"}
    assert shop.finish(run).status == "failed"

    shop.broken = set()
    shop.queuety.retry_workflow(run)

    assert (shop.finish(run).status, paid) == ("completed", ["ann", "b" * 600])


def test_retries_end_as_in_celery(shop):
    @shop.task(bind=True)
    def again(self):
        raise self.retry()

    @shop.task
    def by_hand():
        raise exceptions.Retry

    automatic = shop.echo("automatic", autoretry_for=(Declined,))
    shop.broken = {"automatic"}

    endings = [type(shop.ended(task.s()).result) for task in (again, automatic, by_hand)]

    assert endings == [exceptions.MaxRetriesExceededError, Declined, exceptions.Retry]
    assert shop.called == ["again"] * 4 + ["automatic"] * 4 + ["by_hand"] * 4


def test_a_retry_that_the_task_catches_happens_and_keeps_its_options(shop):
    @shop.task
    def careless():
        try:
            if not careless.request.retries:
                careless.retry(countdown=600, queue="slow")
        except Exception:
            return "caught"
        return "done"

    assert shop.ended(careless.s().set(priority=3)).get() == "done"
    first, second = shop.sent
    assert (second.queue, second.priority, (second.at - first.at).seconds) == ("slow", "3", 600)


def test_hooks_and_the_tasks_own_receivers_are_called(shop):
    heard = []

    class Hooked(Task):
        def before_start(self, task_id, args, kwargs):
            heard.append("before")

        def on_retry(self, exc, task_id, args, kwargs, einfo):
            heard.append(("retry", type(exc)))

        def on_success(self, retval, task_id, args, kwargs):
            heard.append(("success", retval))
            raise RuntimeError("this changes nothing")

        def on_failure(self, exc, task_id, args, kwargs, einfo):
            heard.append(("failure", type(exc), "Declined" in einfo.traceback))

        def after_return(self, status, retval, task_id, args, kwargs, einfo):
            heard.append(status)

    good, bad = (
        shop.echo("good", base=Hooked),
        shop.echo("bad", base=Hooked, autoretry_for=(Declined,), max_retries=1),
    )
    shop.broken = {"bad"}

    def receiver(exception, **_):
        heard.append("receiver")

    signals.task_failure.connect(receiver, sender=shop.app.tasks["bad"])
    shop.ended(good.s() | bad.s())

    assert heard == [
        *("before", ("success", "good"), "SUCCESS"),
        *("before", ("retry", Declined)),
        *("before", ("failure", Declined, True), "receiver", "FAILURE"),
    ]


def ignoring(shop):
    @shop.task
    def ignore(*_):
        raise exceptions.Ignore

    return ignore


@pytest.mark.parametrize("place", ["chain", "header", "leg"])
def test_ignore_ends_the_canvas(shop, place):
    a, after, ignore = shop.echo("a"), shop.echo("after"), ignoring(shop).s()
    ignore.link(after.s())
    ignore.link_error(after.s())
    first = {
        "chain": ignore,
        "header": group(a.s(), ignoring(shop).s()),
        "leg": group(a.s(), ignore | after.s()),
    }

    result = shop.ended(first[place] | after.s())

    assert (result.state, result.ready(), shop.status(result.workflow_id).status) == (
        "IGNORED",
        True,
        "completed",
    )
    assert "after" not in shop.called


def test_a_task_can_cancel_the_rest_of_its_chain(shop):
    @shop.task(bind=True)
    def enough(self):
        if self.request.chain:
            self.request.chain = None
        return "enough"

    assert shop.ended(enough.s() | shop.echo("after").s()).get() == "enough"


@pytest.mark.parametrize("as_branch", [False, True])
def test_a_retry_of_the_run_goes_on_inside_the_replacement(shop, as_branch):
    a, b = shop.echo("a"), shop.echo("b")

    @shop.task(bind=True)
    def plan(self):
        return self.replace(a.s() | b.s())

    shop.broken = {"b"}
    result = shop.ended((group([plan.s()]) if as_branch else plan.s()) | shop.echo("c").s())
    shop.broken = set()
    shop.queuety.retry_workflow(result.workflow_id)

    assert result.get() == "c"
    assert shop.seen == [("plan",), ("a",), ("b", "a"), ("b", "a"), ("c", ["b"] if as_branch else "b")]


@pytest.mark.slow
def test_tasks_can_replace_each_other_up_to_the_limit(shop):
    @shop.task(bind=True)
    def page(self, left):
        return self.replace(page.s(left - 1)) if left else "last"

    assert shop.ended(page.s(100)).get() == "last"
    result = shop.ended(page.s(101))
    assert "100 levels" in str(result.result)
    assert shop.queuety.explain_workflow(result.workflow_id).cause == "failed"
    copy = shop.queuety.replay_workflow(shop.queuety.export_workflow(result.workflow_id))
    assert shop.cancel(copy).compensation == "completed"


def test_add_to_chord_is_refused(shop):
    a = shop.echo("a")

    @shop.task(bind=True)
    def grow(self):
        self.add_to_chord(a.s())

    with pytest.raises(DefinitionError, match="add_to_chord"):
        shop.ended(chord([grow.s()], a.s())).get()


def test_errbacks_get_the_failure_in_both_forms(shop):
    told = []

    @shop.app.task(shared=False)
    def direct(request, error, traceback):
        told.append((request.task, request.args, error.args, "Declined" in traceback, request.id))

    @shop.app.task(shared=False)
    def by_id(task_id):
        told.append((task_id, type(shop.app.AsyncResult(task_id).result)))

    shop.app.conf.result_backend = "cache+memory://"
    shop.broken = {"b"}

    shop.ended(shop.echo("a").s() | shop.echo("b").s(1), link_error=[direct.s(), by_id.s()])

    task_id = told[0][-1]
    assert told == [("b", ["a", 1], ("b",), True, task_id), (task_id, Declined)]


def test_a_bodys_errback_hears_of_the_header_once_every_member_has_run(shop):
    @shop.app.task(shared=False)
    def direct(request, error, traceback):
        shop.seen.append((type(error), type(error.__cause__)))

    shop.broken = {"a"}

    shop.ended(chord([shop.echo("a").s(), shop.echo("b").s()], shop.echo("c").s().on_error(direct.s())))

    assert shop.seen == [("a",), ("b",), (exceptions.ChordError, Declined)]


def test_a_link_neither_holds_up_nor_fails_its_canvas(shop):
    shop.broken = {"linked"}
    linked = shop.echo("linked").s().set(countdown=3600)

    result = shop.ended(shop.echo("a").s().set(link=linked) | shop.echo("b").s())
    assert (result.get(), shop.called) == ("b", ["a", "b"])

    shop.skip(hours=1)
    assert (result.state, shop.seen[-1]) == ("SUCCESS", ("linked", "a"))
    assert [one.name for one in shop.queuety.list_workflows(status="failed")] == ["linked"]


@pytest.mark.parametrize(
    ("emptied", "called"), [("chain", ["edit", "linked"]), ("callbacks", ["edit", "after"])]
)
def test_the_chain_and_the_links_are_cancelled_apart(shop, emptied, called):
    @shop.task(bind=True)
    def edit(self):
        setattr(self.request, emptied, None)

    shop.ended(edit.s().set(link=shop.echo("linked").s()) | shop.echo("after").s())

    assert shop.called == called


def test_any_other_edit_of_the_chain_is_refused(shop):
    @shop.task(bind=True)
    def edit(self):
        self.request.chain.pop()

    with pytest.raises(DefinitionError, match="can only be emptied"):
        shop.ended(edit.s() | shop.echo("a").s() | shop.echo("b").s()).get()


def test_retry_takes_new_headers_and_refuses_a_new_id(shop):
    @shop.task(bind=True)
    def page(self, **options):
        return self.request.cursor if self.request.retries else self.retry(**options)

    assert shop.ended(page.s(headers={"cursor": "5"}).set(link=shop.echo("a").s())).get() == "5"
    assert "task_id=" in str(shop.ended(page.s(task_id="other")).result)


def test_a_base_class_that_wraps_the_call_can_still_replace(shop):
    class Wrapping(Task):
        def __call__(self, *args, **kwargs):
            return super().__call__(*args, **kwargs)

    @shop.task(bind=True, base=Wrapping)
    def plan(self):
        return self.replace(shop.echo("a").s())

    assert shop.ended(plan.s() | shop.echo("b").s()).get() == "b"


def test_a_member_knows_its_group(shop):
    @shop.task(bind=True)
    def place(self):
        return [self.request.group, self.request.group_index]

    first, second = shop.ended(group(place.s(), place.s())).get()

    assert first[0] is not None
    assert [first, second] == [[first[0], 0], [first[0], 1]]


@pytest.mark.parametrize(
    ("output", "calls"),
    [
        (None, [("ship", None)]),
        ({"result": 7}, [("receipt", 7), ("ship", 7)]),
        ({"payment": 7}, [("receipt", {"payment": 7}), ("ship", {"payment": 7})]),
    ],
)
def test_a_skipped_task_hands_on_the_operators_output_or_none(shop, output, calls):
    order, charge, receipt, ship = map(shop.echo, ["order", "charge", "receipt", "ship"])
    shop.broken = {"charge"}
    run = shop.ended(order.s() | charge.s().set(link=receipt.s()) | ship.s()).workflow_id

    shop.queuety.skip_step(run, output)
    shop.finish(run)

    assert sorted(shop.seen[2:], key=lambda call: call[0]) == calls
