"""Storing and reading a run's artifacts."""

from dataclasses import dataclass
from typing import Any

from ..errors import InvalidPayload
from ..model import Artifact
from ..store.queries import artifacts
from ..values import checks, codec
from ..values.clock import to_datetime
from .transaction import Change
from .view import View


@dataclass(frozen=True)
class NewArtifact:
    key: str
    kind: str
    encoded: str

    @classmethod
    def of(cls, key: str, content: Any, kind: str, metadata: Any) -> "NewArtifact":
        key = checks.name("An artifact's key", key, InvalidPayload)
        kind = checks.name("An artifact's kind", kind, InvalidPayload)
        body = {"content": content, "metadata": {} if metadata is None else metadata}
        return cls(key, kind, codec.encode(body, "artifact"))

    def store(self, change: Change, step_name: str | None = None) -> None:
        values = {"kind": self.kind, "body": self.encoded, "step_name": step_name, "updated_at": change.now}
        artifacts.put(change.db, change.run.id, self.key, **values)
        change.run.has_artifacts = True


def read(view: View, key: str | None = None) -> list[Artifact]:
    found = []
    for row in view.query(lambda db: artifacts.read(db, view.run.id, key)):
        body, moment = codec.decode(row.body), to_datetime(row.updated_at)
        found.append(Artifact(row.name, row.kind, body["content"], body["metadata"], row.step_name, moment))
    return found
