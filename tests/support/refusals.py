"""Makes a real server refuse writes with an error that only a fault or another product would give."""

from contextlib import contextmanager


@contextmanager
def refusing(site, code, message, table="queuety_events"):
    """Inserts into the table fail. Every commit of a result inserts an event, and a claim does not."""
    with site.engine.begin() as db:
        db.exec_driver_sql(
            f"CREATE TRIGGER refusal BEFORE INSERT ON {table} FOR EACH ROW "
            f"SIGNAL SQLSTATE 'HY000' SET MYSQL_ERRNO = {code}, MESSAGE_TEXT = '{message}'"
        )
    try:
        yield
    finally:
        with site.engine.begin() as db:
            db.exec_driver_sql("DROP TRIGGER refusal")


def failed_attempts(site, *runs):
    events = (event for run in runs for event in site.queuety.workflow_timeline(run))
    return [event.error for event in events if event.kind == "attempt_failed"]
