"""What a Prometheus scrape costs with full tables, and at its worst: when every sleeping run is overdue."""

from prometheus_client import CollectorRegistry, generate_latest

from benchmarks import history
from benchmarks.rig import Rig
from benchmarks.scale import milliseconds
from queuety_celery.metrics import QueuetyCollector
from tests.support.lab import Lab


def report(case, registry):
    took = milliseconds(lambda: generate_latest(registry), times=7)
    finished = registry.get_sample_value("queuety_runs", {"name": "sequence", "status": "completed"})
    overdue = registry.get_sample_value("queuety_overdue_timers")
    print(f"{case}: {took:.0f} ms a scrape ({finished:,.0f} finished runs, {overdue:,.0f} overdue timers)")


def main():
    with Lab() as lab, Rig(lab) as rig:
        history.fill(rig, finished=1_000_000, sleeping=100_000)
        rig.worker.stop()
        registry = CollectorRegistry()
        registry.register(QueuetyCollector(rig.queuety))
        report("Healthy", registry)
        with rig.sql.begin() as db:
            db.exec_driver_sql("UPDATE queuety_jobs SET due_at = 1, check_at = 1")
        report("All overdue", registry)


if __name__ == "__main__":
    main()
