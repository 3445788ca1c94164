"""Which revision of the tables this release needs, and where a database keeps its own."""

REVISION = 5
VERSION_TABLE = "queuety_version"
