"""Which revision of the tables this release needs, and where a database keeps its own."""

REVISION = 4
VERSION_TABLE = "queuety_version"
