"""For the ``env.py`` of an app whose own Alembic migrations share a database with the workflow tables."""

from typing import Any

__all__ = ["include_name"]


def include_name(name: str | None, type_: str, parent_names: Any) -> bool:
    """For ``context.configure(include_name=...)``, so that autogenerate does not drop the workflow tables."""
    return not (type_ == "table" and (name or "").startswith("queuety_"))
