"""Finding a run, and seeing why it is stuck."""

import json
import re
import shlex
from uuid import uuid4

import pytest

from queuety_celery import END
from tests.app import basic, failing, fanning, hostile, order
from tests.support.cli import COLOURS, cli, cli_json, on_screen, rows
from tests.support.site import QUEUETY
from tests.support.waiting import wait_for
from tests.transport.test_flower import Flower

pytestmark = pytest.mark.databases("mariadb")

HOSTILE = "a\x1b]0;title\x07\x1b[2J\x9b31m\r\b\x7f\u202e\ud800 [blink]b[/blink] [/] :smile: {x}"
MARKUP = "[/][blink]:smile:"


def suggestions(site, run):
    advice = cli(site, "status", run).stdout.partition("\nnext ")[2]
    return [shlex.split(line, comments=True) for line in advice.splitlines()]


def test_a_run_is_found_by_its_key_with_the_task_ids_that_a_restarted_flower_forgot(site):
    flower = Flower(site)
    flower.process.wait_until(flower.hears_a_worker)
    key = f"customer-{uuid4()}"
    campaign = site.queuety.workflow("campaign").then(order.reserve, "welcome").then(order.charge, "offer")
    run = campaign.delay(days=10, name="rest").then(order.ship).idempotency_key(key).dispatch()
    task_ids = [task["uuid"] for task in flower.ended_tasks(run, 2)]
    flower.process.kill()
    flower = Flower(site)
    try:
        flower.process.wait_until(flower.hears_a_worker)
        assert flower.tasks_of(run) == []
    finally:
        flower.process.kill()

    shown = site.run(*QUEUETY, "timeline", f"key:{key}").stdout

    assert re.findall(r"[0-9a-f-]{36}", shown) == task_ids
    assert [row["ID"] for row in rows(site, "list", "--key", key)] == [str(run)]
    assert all(task_id in on_screen(site, "timeline", run) for task_id in task_ids)
    assert re.search(r"step +rest \(3 of 4\)\nwaiting +until 20", cli(site, "status", f"key:{key}").stdout)


def test_list_filters_and_pages(private_site):
    site, queuety = private_site, private_site.queuety
    gate = queuety.workflow("gate").wait_for_approval()
    first, second, third = [gate.idempotency_key(f"order-{n}").dispatch() for n in range(3)]
    broken = queuety.workflow("broken").for_each("items", fanning.echo).idempotency_key("order-0").dispatch()
    queuety.pause_workflow(second)

    def ids(*words):
        return [run["workflow_id"] for run in cli_json(site, "list", *words)]

    assert ids() == [broken, third, second, first]
    assert ids("--status", "paused") == [second]
    assert ids("--name", "gate", "--status", "waiting_for_signal") == [third, first]
    assert ids("--key", "order-0") == [broken, first]
    assert ids("--error", "key is missing") == [broken]
    assert ids("--compensation", "failed") == []
    assert f"--before {third}" in cli(site, "list", "--limit", 2).stderr
    assert ids("--limit", 2, "--before", third) == [second, first]
    assert cli(site, "list", "--limit", 2, "--before", third).stderr == ""
    assert f"{broken} (broken, failed), {first} (gate" in cli(site, "pause", "key:order-0", expect=2).stderr
    for columns in (80, 120):
        screen = on_screen(site, "list", columns=columns)
        assert max(map(len, screen.splitlines())) <= columns
        assert "waiting_for_signal" in screen
        assert ("InvalidState" in screen) == (columns == 120)


@pytest.mark.databases("sqlite", "mariadb", "mysql")
def test_status_names_the_worker_and_the_task_of_a_step_in_flight(site):
    site.gates.hold("report_progress")
    run = site.queuety.workflow("slow").then(basic.report_progress, "crunch").dispatch()
    site.wait_for_status(run, progress={"done": 3, "total": 10})

    [job] = cli_json(site, "status", run)["jobs"]
    shown = cli(site, "status", run).stdout
    site.gates.release_all()
    site.finish(run)

    [done] = [event for event in site.queuety.workflow_timeline(run) if event.task_id]
    assert (job["status"], job["task_id"], job["attempts"]) == ("running", done.task_id, 1)
    assert f"slow.crunch: running on {done.worker}" in shown
    assert '{"done": 3, "total": 10}' in shown


def test_status_names_the_queue_that_nobody_consumes(site):
    run = site.queuety.workflow("lonely").on_queue("nobody").then(basic.do_nothing).dispatch()

    assert "in queue nobody, and no worker has taken it" in cli(site, "status", run).stdout
    assert suggestions(site, run) == [["doctor"]]
    message = site.queuety.explain_workflow(run).message
    shown = {"cause": "no_consumer", "message": message, "actions": ["pause_workflow", "cancel_workflow"]}
    assert cli_json(site, "status", run)["explanation"] == shown
    assert re.search(f"cause +no_consumer\nwhy +{re.escape(message)}\n", cli(site, "status", run).stdout)
    assert f"\tno_consumer\t{message}\n" in cli(site, "watch", run, "--timeout", 0, expect=7).stdout
    lines = cli(site, "watch", run, "--timeout", 0, "--json", expect=7).stdout.splitlines()
    assert json.loads(lines[-1])["explanation"] == shown
    site.queuety.cancel_workflow(run)


def test_status_shows_a_back_off_with_its_error(site):
    run = site.queuety.workflow("flaky").then(failing.ask_to_wait).dispatch({"refusals": 1, "seconds": 3600})
    wait_for(lambda: any(event.error for event in site.queuety.workflow_timeline(run)))

    assert re.search(r"due 20.*\n.*1 attempt\n.*last error: RetryAfter", cli(site, "status", run).stdout)


@pytest.mark.parametrize("demands", [{}, {"correlation_key": "order", "match_payload": {"paid": True}}])
def test_the_command_that_status_suggests_frees_the_run(site, demands):
    run = site.queuety.workflow("paying").wait_for_signal("it's paid", **demands).dispatch({"order": uuid4()})

    [command] = suggestions(site, run)
    cli(site, *command)

    assert site.finish(run).status == "completed"


def test_a_large_state_is_shortened_unless_asked_for(site):
    state = {"huge": 10**5000, **{f"key{n}": "x" * 1000 for n in range(50)}}
    run = site.queuety.workflow("large").wait_for_approval().dispatch(state)

    assert len(cli(site, "status", run).stdout) < 5000
    assert cli(site, "status", run, "--full").stdout.count("x" * 1000) == 50
    assert "1" + "0" * 5000 in cli(site, "status", run, "--json").stdout


def test_timeline_and_state_at_show_the_past(site):
    site.faults.inject("ship", permanent=True)
    run = site.finish(order.order_saga(site.queuety).dispatch()).workflow_id

    assert [(row["EVENT"], row["STEP"], row["DETAIL"]) for row in rows(site, "timeline", run)][2:4] == [
        ("step_completed", "charge", ""),
        ("attempt_failed", "ship", "PermanentError: ship was refused"),
    ]
    assert "Traceback" not in on_screen(site, "timeline", run)
    assert "Traceback" in on_screen(site, "timeline", run, "--full")
    assert cli_json(site, "timeline", run)[1]["output"] == order.RESERVED
    assert cli_json(site, "state-at", run, "charge") == order.CHARGED
    assert cli_json(site, "state-at", run, 0) == order.RESERVED
    assert "never completed" in cli(site, "state-at", run, "ship", expect=4).stderr


def test_a_terminal_is_spared_most_of_a_fan_outs_events(site):
    run = site.queuety.workflow("wide").for_each("items", fanning.echo).dispatch({"items": [0] * 13})
    site.finish(run)
    screen = on_screen(site, "timeline", run)

    assert (screen.count("branch_completed"), "Not shown: 3 more" in screen) == (10, True)
    assert cli(site, "timeline", run).stdout.count("branch_completed") == 13


def test_a_step_named_like_an_index_is_found_by_its_name(site):
    run = site.queuety.workflow("odd").then(order.reserve, "1").then(order.charge, "0").dispatch()
    site.finish(run)

    assert cli_json(site, "state-at", run, 0) == order.CHARGED


def test_artifacts_are_listed_shown_and_saved_exactly(site, tmp_path):
    run = site.queuety.workflow("filing").wait_for_approval().dispatch()
    site.queuety.put_artifact(run, "scan", b"\x89PNG\r\n\x00", "png")
    site.queuety.put_artifact(run, "letter", "Dear\tZoë\r\n", "text")

    assert {row["KEY"]: row["BYTES"] for row in rows(site, "artifacts", run)} == {"scan": "7", "letter": "11"}
    assert cli_json(site, "artifacts", run, "letter")["content"] == "Dear\tZoë\r\n"
    for key, content in [("scan", b"\x89PNG\r\n\x00"), ("letter", "Dear\tZoë\r\n".encode())]:
        cli(site, "artifacts", run, key, "--output", tmp_path / key)
        assert (tmp_path / key).read_bytes() == content
    cli(site, "artifacts", run, "absent", expect=3)


@pytest.fixture(scope="module")
def hostile_run(shared_site):
    site = shared_site("mariadb")
    flow = site.queuety.workflow(MARKUP).version(MARKUP).then(hostile.spread, MARKUP).then(hostile.complain)
    return site.finish(flow.idempotency_key(HOSTILE).dispatch({"text": HOSTILE})).workflow_id


@pytest.mark.parametrize("columns", [None, 400], ids=["pipe", "terminal"])
@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["list", "--name", MARKUP], 0),
        (["cancel", "--name", MARKUP, "--dry-run"], 0),
        (["status", "RUN", "--full"], 0),
        (["status", "RUN", "--json"], 0),
        (["status", f"key:{HOSTILE}?"], 3),
        (["timeline", "RUN", "--full"], 0),
        (["state-at", "RUN", MARKUP], 0),
        (["artifacts", "RUN", "page"], 0),
        (["export", "RUN"], 0),
        (["watch", "RUN"], 6),
        (["watch", "RUN", "--json"], 6),
    ],
    ids=lambda value: ascii(value[0]) if isinstance(value, list) else None,
)
def test_users_text_stays_text(site, hostile_run, words, code, columns):
    words = [hostile_run if word == "RUN" else word for word in words]
    shown = cli(site, *words, columns=columns, expect=code).output
    if columns:
        shown = COLOURS.sub("", shown)
    if columns and words[0] == "watch":
        shown = re.sub(r"\r|\x1b\[(2K|1A|\?25[hl])", "", shown)  # its own redrawing

    assert re.sub(r"[\n\t]", "", shown).isprintable()
    assert re.search(r"a\\+(x1b|u001b)]0;title\\+(x07|u0007)\S+\\r", shown)
    assert "[blink]b[" in shown


def test_graph_draws_jumps_children_and_compensations(offline_queuety):
    queuety = offline_queuety
    child = queuety.workflow("child").parallel([order.reserve, order.ship], "both")
    queuety.register_workflow(
        queuety.workflow("drawn")
        .then(order.charge, "charge")
        .compensate_with(order.refund)
        .wait_for_signal("paid", timeout=5, on_timeout=END, name='x"] --> <b>#_`')
        .repeat_until("charge", "done", name="again")
        .run_workflow("end", child)
    )

    lines = [line.strip() for line in cli(queuety, "graph", "--template", "drawn").stdout.splitlines()]

    assert lines[0] == "flowchart TD"
    assert {
        's0["charge"]',
        's0 -.-|"undo"| s0u[/"refund"/]',
        's1(["x#34;#93; #45;#45;#62; #60;b#62;#35;#95;#96;<br>signal paid"])',
        's1 -.->|"timeout"| s4',
        's2 -.->|"until"| s0',
        's3c0[["both<br>parallel reserve ship"]]',
        's3 -.->|"starts"| s3c0',
    } <= set(lines)
    assert "Registered: drawn" in cli(queuety, "graph", "--template", "other", expect=3).stderr


def test_graph_colours_a_run(site):
    site.faults.inject("ship", permanent=True)
    run = site.finish(order.order_saga(site.queuety).dispatch()).workflow_id

    def marks():
        return re.findall(r"class s\d (\w+)", cli(site, "graph", run).stdout)

    assert marks() == ["completed", "completed", "failed"]
    site.queuety.cancel_workflow(run)
    site.finish(run)
    assert marks() == ["undone", "undone"]
