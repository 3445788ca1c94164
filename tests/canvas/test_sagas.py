"""``compensate=`` makes a canvas a saga."""

import pytest
from celery import exceptions, group

from queuety_celery import DefinitionError, QueuetyError
from tests.canvas.conftest import Declined


def undoable(shop, name):
    return shop.echo(name).si().set(compensate=shop.echo(f"undo_{name}").s("why"))


def undone(shop):
    return [call for call in shop.seen if call[0].startswith("undo")]


def test_a_failure_undoes_the_tasks_newest_first_each_with_its_result(shop):
    a, b, c, d, e = (undoable(shop, name) for name in "abcde")
    shop.broken = {"e"}

    result = shop.ended(a | group(b | c, d) | e)

    with pytest.raises(Declined):
        result.get()
    assert sorted(undone(shop)) == [(f"undo_{name}", name, "why") for name in "abcd"]
    assert shop.called[-1] == "undo_a"
    assert shop.called.index("undo_c") < shop.called.index("undo_b")
    assert shop.status(result.workflow_id).compensation == "completed"


def test_the_members_that_succeeded_are_undone_when_another_fails(shop):
    shop.broken = {"a"}

    shop.ended(group(undoable(shop, name) for name in "abc"))

    assert sorted(call[0] for call in undone(shop)) == ["undo_b", "undo_c"]


def test_revoke_undoes_it(shop):
    result = shop.durable(undoable(shop, "a") | undoable(shop, "b").set(countdown=60)).delay()
    shop.drain()
    with pytest.raises(QueuetyError, match="terminate"):
        result.revoke(terminate=True)

    result.revoke()

    with pytest.raises(exceptions.TaskRevokedError):
        result.get()
    assert (result.state, shop.called) == ("REVOKED", ["a", "undo_a"])


@pytest.mark.parametrize("ending", ["no answer", "result that cannot be stored"])
def test_a_task_in_doubt_is_held_and_its_compensation_then_gets_none(shop, ending):
    shop.app.conf.result_backend = "cache+memory://"

    @shop.task
    def charge(_):
        if ending == "no answer":
            raise TimeoutError
        return object()

    run = shop.ended(
        undoable(shop, "a") | charge.s().set(compensate=shop.echo("undo_charge").s())
    ).workflow_id
    assert shop.status(run).error.startswith("InDoubt")

    shop.queuety.retry_compensation(run, held=True)

    assert shop.finish(run).compensation == "completed"
    assert sorted(undone(shop)) == [("undo_a", "a", "why"), ("undo_charge", None)]


def test_a_saga_that_is_cut_off_by_ignore_is_undone(shop):
    @shop.task
    def ignore(_):
        raise exceptions.Ignore

    result = shop.ended(undoable(shop, "a") | ignore.s().set(compensate=shop.echo("undo_ignore").s()))

    assert (result.state, undone(shop)) == ("IGNORED", [("undo_a", "a", "why")])


def replacing(shop, by):
    @shop.task(bind=True)
    def plan(self):
        return self.replace(by)

    return plan.si()


@pytest.mark.parametrize("as_member", [False, True])
def test_a_replacement_is_undone_with_its_saga(shop, as_member):
    plan, shop.broken = replacing(shop, undoable(shop, "b")), {"c"}

    shop.ended(
        undoable(shop, "a") | (group(plan, shop.echo("d").si()) if as_member else plan) | shop.echo("c").si()
    )

    assert [call[0] for call in undone(shop)] == ["undo_b", "undo_a"]


def test_a_replaced_task_is_undone_with_the_result_of_its_replacement(shop):
    plan, shop.broken = replacing(shop, shop.echo("b").s(1)), {"c"}

    shop.ended(plan.set(compensate=shop.echo("undo_plan").s(2)) | shop.echo("c").si())

    assert undone(shop) == [("undo_plan", "b", 2)]


def test_a_replacement_does_not_start_once_the_saga_is_revoked(shop):
    @shop.task(bind=True)
    def plan(self):
        result.revoke()
        return self.replace(shop.echo("b").s())

    result = shop.durable(undoable(shop, "a") | plan.si()).delay()
    shop.finish(result.workflow_id)

    assert shop.called == ["a", "plan", "undo_a"]


def test_only_a_saga_can_have_a_replacement_with_compensations(shop):
    with pytest.raises(DefinitionError, match="not started as a saga"):
        shop.ended(replacing(shop, undoable(shop, "b"))).get()


def test_a_task_whose_replacement_is_cut_off_by_ignore_is_in_doubt(shop):
    @shop.task
    def ignore(_):
        raise exceptions.Ignore

    plan = replacing(shop, shop.echo("charge").s() | ignore.s())

    run = shop.ended(plan.set(compensate=shop.echo("undo_plan").s())).workflow_id
    assert shop.status(run).error.startswith("InDoubt")

    shop.queuety.retry_compensation(run, held=True)
    shop.finish(run)
    assert undone(shop) == [("undo_plan", None)]
