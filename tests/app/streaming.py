"""Steps that stream, report progress or store artifacts."""

from queuety_celery import step_context
from tests.app.order import QUICK_BACKOFF
from tests.support.inside import perform, record
from tests.support.registration import handler


def words_after(stored, state):
    """Each word has a gate and a fault of its own, ahead of it: word0, word1 and so on."""
    for index in range(len(stored), len(state["words"])):
        perform(f"word{index}", state, stored=list(stored))
        yield state["words"][index]


@handler(backoff=QUICK_BACKOFF)
def dictate(state):
    yield from words_after(step_context().chunks, state)


@handler
def dictate_and_join(state):
    yield from state["words"]
    return {"text": "".join(step_context().chunks)}


@handler(backoff=QUICK_BACKOFF)
class Dictation:
    def stream(self, state, existing_chunks):
        return words_after(existing_chunks, state)

    def on_complete(self, chunks, state):
        perform("on_complete", state)
        return {"text": "".join(chunks), "expected": len(state["words"])}


@handler
class PlainDictation:
    def stream(self, state, existing_chunks):
        return state["words"]


@handler
def sign_chunks(state):
    attempt = step_context().attempt
    try:
        for word in words_after(step_context().chunks, state):
            yield f"{word} by {attempt}"
    finally:
        record("sign_chunks", "closed")


@handler
def draft(state):
    number = state.get("drafts", 0) + 1
    perform("draft", state, stored=step_context().chunks)
    yield f"draft {number}"
    return {"drafts": number}


@handler
def is_approved(state):
    return state["decision"]["outcome"] == "approved"


@handler
def beat(state):
    for index, progress in enumerate(state["beats"]):
        step_context().heartbeat(progress)
        perform(f"beat{index}", state)


@handler(backoff=QUICK_BACKOFF)
def file_report(state):
    context = step_context()
    perform("before_report", state)
    try:
        context.put_artifact("report", f"attempt {context.attempt}", "markdown", {"pages": 1})
    finally:
        record("file_report", "closed")
    perform("after_report", state)
