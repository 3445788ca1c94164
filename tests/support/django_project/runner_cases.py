"""Tests as a Django project has them. The site's database and broker must see nothing of them."""

import io
import re
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from django.conf import settings
from django.contrib.auth.models import Permission, User
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.test import Client, SimpleTestCase, TestCase, TransactionTestCase
from orders.models import Order
from shop.celery import queuety

from queuety_celery import SetupError, shared_handler
from queuety_celery.testing import WorkflowKit

from .callers import counting, gate, rolled_back
from .workflows import count_async

HAS_OWN_DATABASE = bool(settings.CELERY_QUEUETY_URL)


class WithoutAKit(TestCase):
    @classmethod
    def setUpTestData(cls):
        cls.waiting = gate().dispatch({"item": "kettle"})

    def test_a_test_has_its_own_runs(self):
        assert [run.status for run in queuety.list_workflows()] == ["waiting_for_signal"]
        queuety.signal(self.waiting, "go")
        async_to_sync(queuety.aio.dispatch)(counting, {"item": "kettle"})

        assert queuety.wait_until_finished(self.waiting, timeout=5).status == "completed"

    test_and_so_has_the_next = test_a_test_has_its_own_runs

    def test_a_kit_has_the_runs_that_were_made_before_it(self):
        with WorkflowKit(queuety) as kit:
            assert gate().dispatch({"item": "kettle"}) != self.waiting
            queuety.signal(self.waiting, "go")
            assert kit.finish(self.waiting).status == "completed"

    def test_the_test_database_has_the_tables_unless_workflows_have_their_own(self):
        assert ("queuety_runs" in connection.introspection.table_names()) != HAS_OWN_DATABASE

    def test_the_doctor_reaches_no_server(self):
        with pytest.raises(CommandError):
            call_command("queuety", "doctor")


class AfterAFlush(TransactionTestCase):
    def test_a_test_has_its_own_runs(self):
        assert queuety.list_workflows() == []
        counting.dispatch({"item": "kettle"})

    test_and_so_has_the_next = test_a_test_has_its_own_runs

    def test_a_callback_that_raises_undoes_no_run(self):
        with suppress(ZeroDivisionError), transaction.atomic():
            transaction.on_commit(lambda: 1 / 0)
            run = counting.dispatch({"item": "kettle"}, connection=False if HAS_OWN_DATABASE else None)

        assert queuety.workflow_status(run)

    def test_an_async_handler_sees_the_tests_rows(self):
        Order.objects.create(item="kettle")
        with WorkflowKit(queuety) as kit:
            assert kit.run(queuety.workflow("async").then(count_async), {"item": "kettle"}).state[
                "counts"
            ] == [1]


@shared_handler(transactional=True)
def without_the_orm(state):
    return {"done": True}


class WithoutADatabase(SimpleTestCase):
    def test_a_transactional_handler_runs(self):
        with WorkflowKit(queuety) as kit:
            assert kit.run(queuety.workflow("plain").then(without_the_orm)).state == {"done": True}


class _InTheKit:
    def setUp(self):
        self.kit = WorkflowKit(queuety).__enter__()
        self.addCleanup(self.kit.__exit__, None)

    def test_what_is_rolled_back_leaves_no_trace(self):
        waiting = gate().dispatch({"item": "kettle"})
        with transaction.atomic():
            kept = counting.dispatch({"item": "kettle"})
            with rolled_back():
                counting.dispatch({"item": "kettle"})
                queuety.signal(waiting, "go")
                apart = counting.dispatch({"item": "kettle"}, connection=False)
            with self.assertRaisesMessage(SetupError, "has changed"):
                queuety.wait_until_finished(kept)
        self.kit.drain()

        found = {run.workflow_id: run.status for run in queuety.list_workflows()}
        assert found == {waiting: "waiting_for_signal", kept: "completed", apart: "completed"}

    def test_the_orm_commits_with_the_step(self):
        for then in ("fail twice", "dispatch", "nest"):
            state = {"item": then, "then": then, "is_in_kit": True}
            run = self.kit.run(queuety.workflow("debit").then("debit"), state)

            assert run.status == "completed", run.error
            assert [Order.objects.filter(item=item).count() for item in (then, f"after {then}")] == [1, 1]
        assert len(queuety.list_workflows(name="from dispatch")) == 1


if HAS_OWN_DATABASE:

    class AsInProduction(TestCase):
        def test_a_block_of_the_codes_own_is_refused(self):
            with transaction.atomic(), self.assertRaisesMessage(SetupError, "on_commit"):
                counting.dispatch({"item": "kettle"})

else:

    class InATestCase(_InTheKit, TestCase): ...

    class InATransactionTestCase(_InTheKit, TransactionTestCase): ...

    class Dashboard(TestCase):
        def visitor(self, *permissions, is_staff=True):
            user = User.objects.create_user(f"user{User.objects.count()}", is_staff=is_staff)
            user.user_permissions.set(Permission.objects.filter(codename__in=permissions))
            client = Client(enforce_csrf_checks=True)
            client.force_login(user)
            return client

        def setUp(self):
            self.run_id = gate().dispatch({"item": "kettle"})
            self.page = f"/admin/workflows/runs/{self.run_id}"

        def pause(self, client, **changes):
            form = dict(re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', client.get(self.page).text))
            return client.post(f"{self.page}/pause", {**form, **changes}).status_code

        def test_it_is_behind_the_admins_login(self):
            for client in (Client(), self.visitor("view_workflow", is_staff=False)):
                assert client.get(self.page).url == f"/admin/login/?next={self.page}"
            assert self.visitor().get(self.page).status_code == 403

        def test_one_permission_views(self):
            client = self.visitor("view_workflow")

            assert "read-only" in client.get(self.page).text
            assert client.get("/admin/workflows/static/dashboard.css")["Content-Type"].startswith("text/css")
            assert self.pause(client) == 403

        def test_the_other_acts(self):
            client = self.visitor("change_workflow")

            assert (self.pause(client, csrf_token=""), self.pause(client)) == (403, 303)
            assert queuety.workflow_timeline(self.run_id)[-1].actor == "user0 (dashboard)"

        def test_the_model_without_a_table_troubles_no_command(self):
            call_command("dumpdata", "queuety", "--all", stdout=io.StringIO())
            call_command("makemigrations", check=True, dry_run=True, verbosity=0)
