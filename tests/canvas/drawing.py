"""Random canvases, and the tasks that they are made of. Each task notes what it was called with."""

import json
from collections import Counter
from zlib import crc32

from celery import chain, chord, group


class Declined(Exception):
    pass


def register(app, directory):
    def note(trial, tag, *seen):
        with (directory / f"{trial}.calls").open("ab", buffering=0) as file:
            file.write(json.dumps([tag, repr(seen)]).encode() + b"\n")

    def task(**options):
        return lambda body: app.task(name=f"drawn.{body.__name__}", shared=False, **options)(body)

    @task()
    def plain(*args, trial, tag, **kwargs):
        note(trial, tag, args, kwargs)
        return (tag, {crc32(repr(args).encode()): None})  # JSON changes both the tuple and the key

    @task()
    def failing(*args, trial, tag, **kwargs):
        note(trial, tag, args, kwargs)
        raise Declined("declined")

    @task(bind=True, max_retries=1)
    def retrying(self, *args, trial, tag, times, **kwargs):
        note(trial, tag, args, kwargs, self.request.retries)
        if times:
            again = {"trial": trial, "tag": tag, "times": times - 1}
            raise self.retry((*args, times), again, countdown=0, max_retries=2, exc=Declined("declined"))
        return [tag, len(args)]

    @task(bind=True, autoretry_for=(Declined,), retry_kwargs={"countdown": 0})
    def flaky(self, *args, trial, tag, times, **kwargs):
        note(trial, tag, args, kwargs, self.request.retries)
        if self.request.retries < times:
            raise Declined("declined")
        return tag

    @task(bind=True)
    def replacing(self, *args, trial, tag, by, **kwargs):
        note(trial, tag, args, kwargs)
        raise self.replace(build(app, by, trial))

    @task()
    def mapped(item):
        trial, tag, number = item
        note(trial, tag, number)
        return number * 2

    @task()
    def starred(trial, tag, number):
        note(trial, tag, number)
        return number * 3

    @task()
    def told_the_error(request, error, traceback, *, trial, tag):
        note(trial, tag, type(error.__cause__ or error).__name__)

    @task()
    def told_the_id(task_id, *, trial, tag):
        note(trial, tag, type(task_id))


def calls_of(directory, trial):
    path = directory / f"{trial}.calls"
    return Counter(
        tuple(json.loads(line)) for line in (path.read_bytes().splitlines() if path.exists() else ())
    )


class Drawer:
    """Draws a canvas as JSON, so that it can be built twice, and by a task that replaces itself."""

    def __init__(self, chance):
        self._chance, self._tags = chance, 0
        self.failures = chance.choice([0, 0, 0.1, 0.25])

    def _tag(self):
        self._tags += 1
        return f"t{self._tags}"

    def canvas(self, depth, among=("task", "chain", "group", "chord", "map")):
        chance = self._chance
        kind = (
            chance.choice([one for one in among if one != "map" or chance.random() < 0.3])
            if depth
            else "task"
        )
        return {"kind": kind, **getattr(self, f"_{kind}")(depth)}

    def _task(self, depth):
        chance = self._chance
        name = (
            "failing"
            if chance.random() < self.failures
            else chance.choice([*["plain"] * 6, "retrying", "flaky", "replacing"])
        )
        kwargs = {"tag": self._tag()}
        if name in ("retrying", "flaky"):
            kwargs["times"] = chance.choice([1, 2, 4] if self.failures else [1, 2])
        elif name == "replacing":
            kwargs["by"] = self.canvas(chance.randint(0, 1), ("task", "chain", "group", "chord"))
        args = chance.choice([[], [], [1], ["x", None]])
        return {
            "name": name,
            "args": args,
            "kwargs": kwargs,
            "immutable": chance.random() < 0.25,
            **self._callbacks(),
        }

    def _callbacks(self):
        chance = self._chance
        links = [
            {"kind": "task", "name": "plain", "args": [], "kwargs": {"tag": self._tag()}, "immutable": False}
        ]
        errback = [chance.choice(["told_the_error", "told_the_id"]), f"e{self._tag()}"]
        return {
            "links": links if chance.random() < 0.12 else [],
            "errbacks": [errback] if chance.random() < 0.2 else [],
        }

    def _parts(self, depth, sizes):
        return [self.canvas(self._chance.randint(0, depth - 1)) for _ in range(self._chance.choice(sizes))]

    def _chain(self, depth):
        return {"parts": self._parts(depth, [1, 2, 2, 3, 4]), **self._callbacks()}

    def _group(self, depth):
        return {"parts": self._parts(depth, [0, 1, 2, 2, 3]), "lazily": self._chance.random() < 0.2}

    def _chord(self, depth):
        return {
            **self._group(depth),
            "body": self.canvas(self._chance.randint(0, depth - 1)),
            **self._callbacks(),
        }

    def _map(self, depth):
        return {
            "how": self._chance.choice(["map", "starmap", "chunks"]),
            "tag": self._tag(),
            "size": self._chance.randint(1, 4),
        }


def build(app, drawn, trial):
    def task(name, *args, **kwargs):
        return app.tasks[f"drawn.{name}"].s(*args, trial=trial, **kwargs)

    kind, parts = drawn["kind"], [build(app, part, trial) for part in drawn.get("parts", ())]
    members = (part for part in parts) if drawn.get("lazily") else parts
    if kind == "task":
        built = task(drawn["name"], *drawn["args"], **drawn["kwargs"]).set(immutable=drawn["immutable"])
    elif kind == "chain":
        built = chain(*parts)
    elif kind == "group":
        built = group(members, app=app)
    elif kind == "chord":
        built = chord(members, build(app, drawn["body"], trial), app=app)
    else:
        items = [(trial, drawn["tag"], number) for number in range(drawn["size"])]
        how, starred = drawn["how"], app.tasks["drawn.starred"]
        built = (
            app.tasks["drawn.mapped"].map(items)
            if how == "map"
            else starred.starmap(items)
            if how == "starmap"
            else starred.chunks(items, 2)
        )
    for link in drawn.get("links", ()):
        built.link(build(app, link, trial))
    for name, tag in drawn.get("errbacks", ()):
        built.link_error(task(name, tag=tag))
    return built


def shown(drawn):
    if drawn["kind"] == "map":
        return f"{drawn['how']}({drawn['size']})"
    if drawn["kind"] == "task":
        kwargs = drawn["kwargs"]
        more = shown(kwargs["by"]) if "by" in kwargs else kwargs.get("times", "")
        inside = f"{kwargs['tag']} {more}".strip()
        text = f"{drawn['name']}.{'si' if drawn['immutable'] else 's'}({inside})"
    else:
        parts = ", ".join(map(shown, drawn["parts"]))
        parts = f"({parts} lazily)" if drawn.get("lazily") else f"[{parts}]"
        text = f"{drawn['kind']}({parts}{', ' + shown(drawn['body']) if 'body' in drawn else ''})"
    text += "".join(f".link({shown(link)})" for link in drawn.get("links", ()))
    return text + "".join(f".link_error({name} {tag})" for name, tag in drawn.get("errbacks", ()))
