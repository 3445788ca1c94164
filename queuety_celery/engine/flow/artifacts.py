"""Storing and reading a run's artifacts."""

from dataclasses import dataclass
from typing import Any

from ...errors import InvalidPayload
from ...model import Artifact
from ...store.queries import artifacts
from ...values import checks, codec
from ...values.clock import to_datetime
from ..transaction.change import Change
from ..transaction.view import View


@dataclass(frozen=True)
class NewArtifact:
    key: str
    kind: str
    encoded: str

    @classmethod
    def of(cls, key: str, content: Any, kind: str, metadata: Any) -> "NewArtifact":
        return cls(
            checks.name("An artifact's key", key, InvalidPayload),
            checks.name("An artifact's kind", kind, InvalidPayload),
            codec.encode({"content": content, "metadata": {} if metadata is None else metadata}, "artifact"),
        )

    def store(self, change: Change, step_name: str | None = None) -> None:
        values = {"kind": self.kind, "body": self.encoded, "step_name": step_name, "updated_at": change.now}
        artifacts.put(change.db, change.run.id, self.key, **values)
        change.run.ledger.has_artifacts = True


def read(view: View, key: str | None = None) -> list[Artifact]:
    return [
        Artifact(
            row.name,
            row.kind,
            **codec.decode(row.body),
            step_name=row.step_name,
            updated_at=to_datetime(row.updated_at),
        )
        for row in view.query(lambda db: artifacts.read(db, view.run.id, key))
    ]
