"""Plans, sends out agents, streams a draft from a quorum of them, and redrafts until it is approved.

Run it with ``python examples/demo.py research_pipeline``. Fixed text stands in for searches and a model.
"""

from datetime import timedelta

from common import make_app

from queuety_celery import PermanentError, Queuety, step_context

app = make_app("research_pipeline")
queuety = Queuety(app)

SOURCES = {"papers": "Bees dance to give directions.", "field_notes": "They steer by the sun."}


@queuety.handler
def plan(state):
    return {"tasks": ["archive", "papers", "field_notes"]}


@queuety.handler
def search(state):
    source = state["agent_task"]
    if source not in SOURCES:
        raise PermanentError(f"the {source} is closed")
    return {"finding": SOURCES[source]}


@queuety.handler
def write_draft(state):
    sentences = [agent["finding"] for agent in state["agent_results"].values()]
    if state.get("outcome") == "rejected":
        sentences.append(state["data"]["add"])
    context = step_context()
    # A new attempt goes on after what the last one stored.
    for sentence in sentences[len(context.chunks) :]:
        context.heartbeat({"sentences": len(context.chunks), "of": len(sentences)})
        yield sentence
    context.put_artifact("draft", " ".join(context.chunks), kind="text")
    return {"drafts": state.get("drafts", 0) + 1}


@queuety.handler
def publish(state):
    return {"published": queuety.workflow_artifact(step_context().workflow_id, "draft").content}


# A child has its own options, the queue included.
researcher = queuety.workflow("researcher").on_queue(app.conf.task_default_queue).then(search, "search")

research = (
    queuety.workflow("research")
    .on_queue(app.conf.task_default_queue)
    .max_started_workflows(10)
    .then(plan, "plan")
    .start_agents("tasks", researcher, name="start_agents")
    .wait_for_agents(mode="quorum", quorum=2, timeout=timedelta(minutes=10), name="gather")
    .then(write_draft, "draft")
    # With no result key, the decision's outcome and data merge into the state, where the repeat reads them.
    .wait_for_decision(result_key=None, timeout=timedelta(days=3), name="review")
    .repeat_until("draft", "outcome", "approved", max_iterations=3, name="until_approved")
    .then(publish, "publish")
)


def read_draft(workflow_id):
    for chunk in queuety.stream_chunks(workflow_id, "draft"):
        print(f"  > {chunk}")


def open_gate(workflow_id):
    """The review is in a loop, so each answer says which visit to it the reviewer saw."""
    return queuety.workflow_status(workflow_id).wait_details["gate_id"]


def play_reviewer(workflow_id):
    read_draft(workflow_id)
    print("  The reviewer asks for more.")
    queuety.reject_workflow(
        workflow_id, {"add": "Longer dances mean longer flights."}, gate=open_gate(workflow_id)
    )
    read_draft(workflow_id)
    print("  The reviewer approves.")
    queuety.approve_workflow(workflow_id, gate=open_gate(workflow_id))


DEMO_RUNS = [("Two of three agents succeed, and it takes two drafts:", research, {}, play_reviewer)]
