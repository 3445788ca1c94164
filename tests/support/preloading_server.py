"""Dispatches as a preloading web server does: in the parent, and then in it and its forks at once."""

import json
import multiprocessing
import sys

from tests.app import basic
from tests.support.config import SiteConfig


def main(forks, runs_each):
    _, queuety = SiteConfig.from_environment().build()
    flow = queuety.workflow("request").then(basic.copy_value)
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()

    def serve(name):
        values = [f"{name}.{number}" for number in range(runs_each)]
        answers.put({value: flow.dispatch({"value": value}) for value in values})

    serve("before")
    children = [context.Process(target=serve, args=(f"fork{number}",)) for number in range(forks)]
    for child in children:
        child.start()
    serve("during")
    for child in children:
        child.join()
    serve("after")
    runs = {}
    while not answers.empty():
        runs.update(answers.get())
    print(json.dumps(runs))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
