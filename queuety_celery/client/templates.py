"""The workflows that can be started by name: this process's own, and those that workers have published."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from ..builder import WorkflowBuilder
from ..definition import Debounce, Definition, IdempotencyKey
from ..engine import launch
from ..engine.templates import Own
from ..errors import DefinitionError, SetupError
from ..store.queries import catalog
from .base import Client
from .dispatcher import Dispatcher


class Templates:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.own: dict[str, WorkflowBuilder] = {}

    def register(self, builder: WorkflowBuilder) -> None:
        definition = builder._definition
        self.own[definition.plan.name] = builder
        self._client._own_templates[definition.plan.name] = Own(definition, time.monotonic())
        self.note_state_class(builder)

    def note_state_class(self, builder: WorkflowBuilder) -> None:
        if (dispatcher := Dispatcher.of(builder)).is_typed:
            self._client._validators[builder._definition.hash] = dispatcher.validated

    def publish(self, queues: Collection[str]) -> None:
        engine, registry = self._client._runtime().engine, self._client._registry
        handlers = {one.name: launch.route_of(one) for one in registry.all()}
        workflows = {name: _as_published(builder) for name, builder in self.own.items()}
        ours = engine.context.code_base
        engine.database.transact(
            lambda db: catalog.publish(db, ours, queues, handlers, workflows), patience=1
        )

    def _published(self) -> Mapping[str, catalog.Entry]:
        with suppress(SetupError):  # no database, or no tables: the error about the name says more
            return self._client._own_engine.database.run(catalog.workflows)
        return {}

    def names(self) -> list[str]:
        return sorted({*self.own, *self._published()})

    def get(self, name: str) -> WorkflowBuilder:
        if name in self.own:
            return self.own[name]
        published = self._published()
        if (entry := published.get(name)) is None:
            raise DefinitionError(
                f"No template is named {name!r:.200}. Register it with queuety.register_workflow(builder), "
                "in this process or in a worker that has been started since. "
                f"Registered: {', '.join(sorted({*self.own, *published})) or 'none'}."
            )
        definition, key = Definition.from_text(entry.content["definition"]), entry.content["key"]
        dispatcher = Dispatcher(self._client, None, entry.queues[0])
        keyed = key and (Debounce if "seconds" in key else IdempotencyKey)(**key)
        builder = WorkflowBuilder(definition.plan, self._client._registry, dispatcher, keyed)
        builder._definition = definition
        return builder

    def keyed(self, name: str, idempotency_key: str | None, any_payload: bool) -> WorkflowBuilder:
        template = self.get(name)
        return (
            template
            if idempotency_key is None
            else template.idempotency_key(idempotency_key, any_payload=any_payload)
        )


def _as_published(builder: WorkflowBuilder) -> dict[str, Any]:
    return {"definition": builder._definition.text, "key": builder._key and asdict(builder._key)}
