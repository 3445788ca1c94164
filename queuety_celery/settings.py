"""The ``queuety_*`` settings of the host's Celery configuration."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .errors import SetupError
from .values import checks
from .values.redaction import Redactor


@dataclass(frozen=True)
class Settings:
    lease_seconds: float = 30
    republish_seconds: float = 60
    countdown_horizon_seconds: float = 60
    poll_seconds: float = 0.25
    inline_seconds: float = 0
    key_retention: float = 400 * 86400
    retention: float | None = None
    embedded_relay: bool = True
    pool_size: int = 10
    failure_handler: str | None = None
    encryption_keys: tuple[str | bytes, ...] = field(default=(), repr=False)
    redactor: Redactor = field(default_factory=Redactor)

    @classmethod
    def read(cls, lookup: Callable[[str], Any]) -> "Settings":
        def length(name: str, *, positive: bool = True) -> float:
            value = lookup(f"queuety_{name}")
            if value is None:
                return float(getattr(cls, name))
            return checks.seconds(f"queuety_{name}", value, positive=positive, error=SetupError)

        embedded = lookup("queuety_embedded_relay")
        if embedded not in (None, True, False):
            raise checks.wrong("queuety_embedded_relay", "True or False", embedded, SetupError)
        size = lookup("queuety_pool_size")
        handler = lookup("queuety_failure_handler")
        keys, patterns = lookup("queuety_encryption_keys"), lookup("queuety_redact")
        if keys is not None and not _is_list_of(str | bytes, keys):
            raise SetupError("queuety_encryption_keys must be a list of Fernet keys, the newest first.")
        if patterns is not None and not _is_list_of(str, patterns):
            raise checks.wrong("queuety_redact", 'a list of patterns like "*password*"', patterns, SetupError)
        return cls(
            encryption_keys=tuple(keys or ()),
            redactor=Redactor(patterns or ()),
            failure_handler=None
            if handler is None
            else checks.name("queuety_failure_handler", handler, SetupError),
            lease_seconds=length("lease_seconds"),
            republish_seconds=length("republish_seconds"),
            countdown_horizon_seconds=length("countdown_horizon_seconds", positive=False),
            poll_seconds=length("poll_seconds"),
            inline_seconds=length("inline_seconds", positive=False),
            key_retention=length("key_retention", positive=False),
            retention=None if lookup("queuety_retention") is None else length("retention"),
            embedded_relay=embedded is None or bool(embedded),
            pool_size=cls.pool_size
            if size is None
            else checks.count("queuety_pool_size", size, 2, SetupError),
        )


def _is_list_of(kind: Any, given: object) -> bool:
    return isinstance(given, list | tuple) and all(isinstance(one, kind) for one in given)
