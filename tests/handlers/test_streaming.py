from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy

from queuety_celery import QueuetyError, WorkflowNotFound
from tests.app import basic, streaming
from tests.support.waiting import wait_for

WORDS = ["Once ", "upon ", "a ", "time"]
PAYLOAD = {"words": WORDS}

both_forms = pytest.mark.parametrize("form", [streaming.dictate, streaming.Dictation])


@pytest.fixture
def flow(site):
    return site.queuety.workflow("streamed")


class Reader:
    """Follows a stream in a thread, so that one that never ends fails the test instead of hanging it."""

    def __init__(self, site, run, **options):
        self.seen = []
        chunks = site.queuety.stream_chunks(run, "story", **options)
        pool = ThreadPoolExecutor(1)
        self._reading = pool.submit(lambda: [self.seen.append(chunk) for chunk in chunks])
        pool.shutdown(wait=False)

    def wait_for(self, chunks):
        wait_for(lambda: self.seen == chunks, what=f"the reader to have {chunks}")

    def to_end(self):
        self._reading.result(timeout=30)
        return self.seen


@pytest.mark.parametrize(
    ("form", "output"),
    [
        (streaming.dictate, {"story_chunks": WORDS}),
        (streaming.dictate_and_join, {"text": "Once upon a time"}),
        (streaming.Dictation, {"text": "Once upon a time", "expected": 4}),
        (streaming.PlainDictation, {"story_chunks": WORDS}),
    ],
)
def test_a_stream_gives_its_output_and_stays_readable(site, flow, form, output):
    run = flow.then(form, "story").dispatch(PAYLOAD)

    assert site.finish(run).state == {**PAYLOAD, **output}
    assert Reader(site, run).to_end() == WORDS
    assert Reader(site, run, after=3).to_end() == WORDS[3:]
    assert Reader(site, run, after=9).to_end() == []


@pytest.mark.parametrize(
    "words",
    [[], ["", "\0", "🙂 é", '"\\', "same", "same", "x" * 100_000], [str(n) for n in range(201)]],
    ids=["none", "odd", "many"],
)
@pytest.mark.all_databases
def test_chunks_come_back_exactly(site, flow, words):
    run = flow.then(streaming.PlainDictation, "story").dispatch({"words": words})

    assert site.finish(run).state["story_chunks"] == words
    assert Reader(site, run).to_end() == words


@pytest.mark.all_databases
def test_a_reader_that_comes_early_follows_live_and_stops_with_the_step(site, flow):
    site.gates.hold("word2")
    flow = flow.wait_for_signal("start").then(streaming.dictate, "story").wait_for_signal("never")
    run = flow.dispatch(PAYLOAD)
    reader = Reader(site, run)
    site.queuety.signal(run, "start")
    reader.wait_for(WORDS[:2])
    site.gates.release("word2")

    assert reader.to_end() == WORDS
    assert site.status(run).status == "waiting_for_signal"


@pytest.mark.databases("mariadb")
def test_a_reader_does_not_stop_when_the_step_starts_between_two_of_its_reads(site, flow):
    site.gates.hold("word2")
    run = flow.wait_for_signal("start").then(streaming.dictate, "story").dispatch(PAYLOAD)
    looks = []

    def start_the_step_at_the_second_look(connection, cursor, statement, *_):
        if "max(queuety_chunks.visit)" in statement:
            looks.append(statement)
            if len(looks) == 2:
                site.queuety.signal(run, "start")
                site.effects.wait_for(run, "word2")

    listener = (sqlalchemy.Engine, "before_cursor_execute", start_the_step_at_the_second_look)
    sqlalchemy.event.listen(*listener)
    try:
        reader = Reader(site, run)
        reader.wait_for(WORDS[:2])
        site.gates.release("word2")
        assert reader.to_end() == WORDS
    finally:
        sqlalchemy.event.remove(*listener)


def test_a_reader_stops_when_the_run_ends_before_the_step(site, flow):
    run = flow.wait_for_signal("start").then(streaming.dictate, "story").dispatch(PAYLOAD)
    reader = Reader(site, run)
    site.queuety.cancel_workflow(run)

    assert reader.to_end() == []


@both_forms
def test_new_attempts_and_a_retry_go_on_from_the_stored_chunks(site, flow, form):
    site.faults.inject("word2")
    run = flow.then(form, "story").dispatch(PAYLOAD)
    assert site.finish(run).status == "failed"
    assert Reader(site, run).to_end() == WORDS[:2]
    site.faults.mend()
    site.queuety.retry_workflow(run)

    assert Reader(site, run).to_end() == WORDS
    assert [effect.details["stored"] for effect in site.effects.of(run, "word2")] == [[], *[WORDS[:2]] * 3]


def test_a_failing_on_complete_streams_nothing_again(site, flow):
    site.faults.inject("on_complete")
    run = flow.then(streaming.Dictation, "story").max_attempts(2).dispatch(PAYLOAD)

    assert "on_complete is down" in site.finish(run).error
    assert site.effects.names(run) == ["word0", "word1", "word2", "word3", "on_complete", "on_complete"]


@pytest.mark.all_databases
def test_each_pass_of_a_loop_starts_a_new_stream(site, flow):
    run = flow.then(streaming.draft, "story").repeat_until("story", "drafts", 2).dispatch()

    assert site.finish(run).state == {"drafts": 2}
    assert [effect.details["stored"] for effect in site.effects.of(run)] == [[], []]
    assert Reader(site, run).to_end() == ["draft 2"]


@pytest.mark.databases("mariadb")
def test_killed_streams_resume_with_their_chunks_and_readers_see_each_once(private_site):
    site = private_site
    doomed = site.start_worker()
    site.gates.hold("word2", attempt=1)
    flow = site.queuety.workflow("killed")
    runs = [flow.then(form, "story").dispatch(PAYLOAD) for form in (streaming.dictate, streaming.Dictation)]
    readers = [Reader(site, run) for run in runs]
    for run, reader in zip(runs, readers, strict=True):
        site.effects.wait_for(run, "word2")
        reader.wait_for(WORDS[:2])
    doomed.kill()
    site.start_worker()

    for run, reader in zip(runs, readers, strict=True):
        assert reader.to_end() == WORDS
        assert site.finish(run).status == "completed"
        assert site.effects.names(run)[:5] == ["word0", "word1", "word2", "word2", "word3"]
        assert site.effects.of(run, "word2")[1].details["stored"] == WORDS[:2]


@pytest.mark.databases("mariadb")
def test_a_worker_that_lost_its_lease_stores_no_chunk_and_no_artifact(private_site):
    site = private_site
    stale = site.start_worker(settings={"queuety_embedded_relay": False})
    for gate in ("word1", "before_report"):
        site.gates.hold(gate, attempt=1)
        site.gates.hold(gate, attempt=2)
    flow = site.queuety.workflow("stale")
    stream = flow.then(streaming.sign_chunks, "story").dispatch({"words": ["a", "b", "c"]})
    report = flow.then(streaming.file_report).dispatch()
    held = [(stream, "word1", "sign_chunks"), (report, "before_report", "file_report")]
    for run, gate, _ in held:
        site.effects.wait_for(run, gate)
    stale.freeze()
    site.start_worker()
    for run, gate, _ in held:
        site.effects.wait_for(run, gate, count=2)
    stale.thaw()
    for run, gate, name in held:
        site.gates.release(gate, attempt=1)
        site.effects.wait_for(run, name, phase="closed")

    assert site.count_rows("queuety_chunks") == 1
    assert site.queuety.workflow_artifacts(report) == []
    site.gates.release_all()
    assert site.finish(stream).state["story_chunks"] == ["a by 1", "b by 2", "c by 2"]
    assert site.finish(report).artifact_keys == ["report"]


def test_a_chunk_that_is_not_text_fails_the_run_at_once(site, flow):
    run = flow.then(streaming.dictate, "story").dispatch({"words": ["a", 7]})

    assert "yielded int" in site.finish(run).error
    assert site.effects.names(run) == ["word0", "word1"]


def test_only_then_streams(site, flow):
    status = site.finish(flow.parallel([streaming.dictate, basic.do_nothing]).dispatch(PAYLOAD))

    assert status.status == "failed"
    assert "only a step added with then() can stream" in status.error


def test_a_wrong_request_for_chunks_is_refused_at_the_call(site, flow):
    run = flow.then(streaming.PlainDictation, "story").dispatch(PAYLOAD)

    with pytest.raises(WorkflowNotFound):
        site.queuety.stream_chunks(987654321, "story")
    with pytest.raises(QueuetyError, match="sorry"):
        site.queuety.stream_chunks(run, "sorry")
    with pytest.raises(QueuetyError, match="after"):
        site.queuety.stream_chunks(run, "story", after=-1)
