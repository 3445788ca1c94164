"""The public surface of the package that is imported, as a flat dict for each section.

Each promise has a key of its own, so that an addition is a new key and changes no other.
"""

import dataclasses
import inspect
import json
import re
from contextlib import contextmanager, suppress
from enum import Enum
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import get_type_hints

import click
from celery import Celery
from click.testing import CliRunner

import queuety_celery
from queuety_celery import Limit, Queuety, QueuetyError, SetupError, step_context
from queuety_celery.testing import WorkflowKit
from tests.released import definitions

MODULES = ["", ".dashboard", ".logs", ".metrics", ".testing", ".contrib.django"]
HANDLER_OPTIONS = {
    "name": "named",
    "max_attempts": 2,
    "backoff": [1, 2],
    "timeout": 5,
    "queue": "slow",
    "priority": "high",
    "cost_units": 3,
    "transactional": True,
    "no_retry_on": (KeyError,),
    "limits": [Limit("limit", concurrency=1)],
}
REQUIRED = "required"


def broken(released, current):
    """What a program written against ``released`` would miss, or would newly have to pass."""
    problems = [
        f"{key} was {value!r}, and is {repr(current[key]) if key in current else 'gone'}"
        for key, value in released.items()
        if key not in current or current[key] != value
    ]
    return problems + [
        f"{key} is new and required"
        for key, value in current.items()
        if key not in released and isinstance(value, list) and REQUIRED in value
        if key.rpartition(" ")[0] in released
    ]


def _queuety(app=None, url=None):
    return Queuety(app or Celery("surface", broker="memory://", set_as_current=False), url)


@contextmanager
def _kit():
    queuety = _queuety()
    with WorkflowKit(queuety) as kit:
        yield queuety, kit


def _exported():
    for suffix in MODULES:
        module = import_module(f"queuety_celery{suffix}")
        yield module.__name__, module
        for name in getattr(module, "__all__", ()):
            yield f"{module.__name__}.{name}", getattr(module, name)


def names():
    for name, value in _exported():
        yield name, value if isinstance(value, str) else "class" if inspect.isclass(value) else "present"
        if inspect.isclass(value):
            for base in value.__mro__[1:-1]:
                if base.__module__ == "builtins" or base.__name__ in queuety_celery.__all__:
                    yield f"{name} is a {base.__name__}", True
    config = import_module("queuety_celery.contrib.django.apps").QueuetyConfig
    yield "Django app", [config.name, config.label]
    command = import_module("queuety_celery.contrib.django.management.commands.queuety").Command
    yield "manage.py queuety", callable(command)
    yield "fixture queuety_kit", hasattr(import_module("queuety_celery.testing.fixtures"), "queuety_kit")


def _signature(name, function):
    yield name, "callable"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        kind = parameter.kind
        if kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            # What they take is pinned by name, as for a handler's options.
            continue
        default = REQUIRED if parameter.default is parameter.empty else repr(parameter.default)
        place = None if kind is parameter.KEYWORD_ONLY else position
        yield f"{name} {parameter.name}", [kind.description, place, default]


def _members(name, owner, members):
    for member in members:
        if not member.startswith("_") and hasattr(owner, member):
            value = getattr(owner, member)
            if inspect.isroutine(value):
                yield from _signature(f"{name}.{member}", value)
            else:
                yield f"{name}.{member}", "attribute"


def parameters():
    for name, value in _exported():
        if inspect.isfunction(value):
            yield from _signature(name, value)
        elif inspect.isclass(value) and not issubclass(value, Enum) and not dataclasses.is_dataclass(value):
            own = [base for base in value.__mro__ if base.__module__.startswith("queuety_celery")]
            yield from _members(name, value, sorted({member for base in own for member in vars(base)}))
            # A builder comes from Queuety.workflow(), and not from its constructor.
            if inspect.isfunction(value.__init__) and value is not queuety_celery.WorkflowBuilder:
                yield from _signature(f"{name}()", value.__init__)
    yield from _signature("queuety_celery.Limit()", Limit)
    for option, value in HANDLER_OPTIONS.items():
        with suppress(QueuetyError, TypeError):
            _queuety().handler(**{option: value})(_handler)
            yield f"handler option {option}", "accepted"
    yield from _step_context()


def _handler(state):
    return None


def _step_context():
    declared, found = get_type_hints(step_context)["return"], []
    members = sorted({*dir(declared), *get_type_hints(declared)})
    with _kit() as (queuety, kit):

        @queuety.handler(name="look", transactional=True)
        def look(state):
            found.extend(_members("step_context()", step_context(), members))

        kit.run(queuety.workflow("look").then("look"))
        yield from _members("kit", kit, ["queuety"])
    yield from found
    yield from _members("RetryAfter()", queuety_celery.RetryAfter(1), ["seconds"])


def values():
    for name, value in _exported():
        if inspect.isclass(value) and issubclass(value, Enum):
            yield from ((f"{name}.{member.name}", [member.value, str(member)]) for member in value)
        elif inspect.isclass(value) and dataclasses.is_dataclass(value):
            yield from ((f"{name}.{field.name}", "field") for field in dataclasses.fields(value))
    with _kit() as (queuety, kit):
        run = kit.run(queuety.workflow("waits").wait_for_signal("go")).workflow_id
        queuety.put_artifact(run, "key", 1)
        status = queuety.workflow_status(run)
        returned = {
            "workflow_status()": status,
            "list_workflows()[0]": queuety.list_workflows()[0],
            "workflow_timeline()[0]": queuety.workflow_timeline(run)[0],
            "workflow_artifact()": queuety.workflow_artifact(run, "key"),
        }
    for name, value in returned.items():
        yield from ((f"{name}.{field.name}", "field") for field in dataclasses.fields(value))
    for field in ("budget", "wait_details"):
        yield from ((f"workflow_status().{field}[{key}]", "key") for key in getattr(status, field))


def commands():
    main = import_module("queuety_celery.cli").main
    for name, command in [("queuety", main), *((f"queuety {n}", c) for n, c in main.commands.items())]:
        yield name, "command"
        for position, argument in enumerate(p for p in command.params if isinstance(p, click.Argument)):
            yield from _cli_parameter(f"{name} argument{position + 1}", argument)
        for option in (p for p in command.params if isinstance(p, click.Option)):
            for flag in (*option.opts, *option.secondary_opts):
                yield from _cli_parameter(f"{name} {flag}", option)


def _cli_parameter(key, parameter):
    takes = "no value" if getattr(parameter, "is_flag", False) else parameter.nargs
    # Click's own mark for "no default" differs between its releases.
    default = parameter.default if isinstance(parameter.default, str | int | float) else None
    shown = None if default is False else default
    yield key, [REQUIRED if parameter.required else "optional", takes, parameter.multiple, shown]
    if parameter.envvar:
        yield f"{key} from {parameter.envvar}", True
    yield from ((f"{key}={choice}", "choice") for choice in getattr(parameter.type, "choices", ()))


def outputs():
    """The keys that commands print with ``--json``."""
    app = Celery("surface", broker="memory://", set_as_current=False)
    main, queuety = import_module("queuety_celery.cli").main, _queuety(app)
    with WorkflowKit(queuety) as kit:
        run = str(kit.run(queuety.workflow("waits").wait_for_signal("go")).workflow_id)
        queuety.put_artifact(int(run), "key", 1)
        for command in (["status", run], ["list"], ["timeline", run], ["artifacts", run], ["pause", run]):
            printed = CliRunner().invoke(main, [*command, "--json"], obj=SimpleNamespace(app=app))
            assert printed.exit_code == 0, printed.output
            yield from _keys(command[0], json.loads(printed.stdout))


def _keys(path, value):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}", "key"
            yield from _keys(f"{path}.{key}", item)
    elif isinstance(value, list) and value:
        yield from _keys(f"{path}[0]", value[0])


def routes():
    app = import_module("queuety_celery.dashboard").create_app(_queuety())
    for rule in app.url_map.iter_rules():
        choice = re.search(r"<any\((.*?)\):\w+>", rule.rule)
        words = re.findall(r"[\w-]+", choice[1]) if choice else []
        for path in [rule.rule.replace(choice[0], word) for word in words] or [rule.rule]:
            for method in rule.methods - {"HEAD", "OPTIONS"}:
                yield f"{method} {re.sub(r'<([a-z]+)[^>]*>', _converter, path)}", "route"


def _converter(match):
    return f"<{match[1]}>"


def metrics():
    with _kit() as (queuety, kit):
        kit.run(queuety.workflow("waits").wait_for_signal("go"))
        families = import_module("queuety_celery.metrics").QueuetyCollector(queuety, timeout=60).collect()
    for family in families:
        yield from ((sample.name, [family.type, *sample.labels]) for sample in family.samples)


def tasks():
    app = Celery("surface", broker="memory://", set_as_current=False)
    _queuety(app)
    for name, task in app.tasks.items():
        if name.startswith("queuety"):
            # A message's arguments go by position, so their names are free to change.
            yield name, "task"
            for position, parameter in enumerate(inspect.signature(task.run).parameters.values()):
                need = REQUIRED if parameter.default is parameter.empty else "optional"
                yield f"{name} argument{position + 1}", [need, parameter.annotation.__name__]


def settings():
    def migrate(**values):
        app = Celery("surface", broker="memory://", set_as_current=False)
        app.conf.update({"queuety_url": f"sqlite:///{file}", **values})
        _queuety(app).migrate()

    with TemporaryDirectory() as directory:
        file = Path(directory) / "surface.db"
        migrate()
        yield "queuety_url", file.exists()
        for name, default in dataclasses.asdict(import_module("queuety_celery.settings").Settings()).items():
            setting = f"queuety_{name}"
            try:
                migrate(**{setting: "nonsense"})
            except SetupError as error:
                # The complaint shows that the setting is still read under this name.
                if setting in str(error):
                    yield setting, repr(default)


def hashes():
    with _kit() as (queuety, _):
        for name, flow in definitions.workflows(queuety).items():
            yield name, queuety.workflow_status(flow.dispatch()).definition_hash


SECTIONS = {
    section.__name__: section
    for section in (names, parameters, values, commands, outputs, routes, metrics, tasks, settings, hashes)
}


def describe(section):
    return json.loads(json.dumps(dict(SECTIONS[section]()), sort_keys=True))


if __name__ == "__main__":
    print(json.dumps([[section, *entry] for section in SECTIONS for entry in describe(section).items()]))
