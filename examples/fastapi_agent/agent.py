"""The workflow. A worker runs it with ``celery -A fastapi_agent.agent worker``."""

import time

import common
from pydantic import BaseModel, Field

from queuety_celery import Queuety, step_context

app = common.make_app("fastapi_agent")
queuety = Queuety(app)


class Question(BaseModel):
    question: str = Field(min_length=1, max_length=500)


class Draft(BaseModel):
    draft: str


def tokens_for(question):
    """Stands in for a language model."""
    words = f"You asked: {question} After some thought, my answer is that it depends on your workload."
    return [f"{word} " for word in words.split()]


@queuety.handler
def draft(state: Question):
    # After a crash, it goes on from the tokens that are stored.
    for token in tokens_for(state.question)[len(step_context().chunks) :]:
        time.sleep(0.05)
        yield token
    return Draft(draft="".join(step_context().chunks).strip())


@queuety.handler
def publish(state: Draft):
    return {"published": state.draft}


answer = (
    queuety.workflow("answer", state=Question)
    .then(draft, "draft")
    .wait_for_approval(name="approval")
    .then(publish, "publish")
)
