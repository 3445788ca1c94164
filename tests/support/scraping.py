"""The collector, as Prometheus would read it."""

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from queuety_celery.metrics import QueuetyCollector

OLDEST = "queuety_outbox_oldest_due_age_seconds"
TIMERS, LEASES = "queuety_overdue_timers", "queuety_expired_leases"


def parsed(text):
    """Each sample's value, by its metric's name and its labels' values."""
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


class Scraper:
    def __init__(self, queuety, **options):
        self._registry = CollectorRegistry(auto_describe=True)
        self._registry.register(QueuetyCollector(queuety, **options))

    def all(self):
        return parsed(generate_latest(self._registry).decode())

    def __call__(self, *key):
        return self.all().get(key)

    def of(self, metric):
        """A metric with one label, by that label's value."""
        return {key[1]: value for key, value in self.all().items() if key[0] == metric}

    def lateness(self):
        found = self.all()
        return [found[OLDEST, "unpublished"], found[OLDEST, "unclaimed"], found[TIMERS,], found[LEASES,]]
