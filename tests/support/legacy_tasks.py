"""A host's old tasks and the workflows built on them. A worker only imports this, with ``--include``."""

from celery import Task, current_task, shared_task

from tests.support.site_app import app, queuety

app.conf.task_routes = {"legacy.routed": {"queue": "routed"}}


@app.task(name="legacy.start")
def start(name, payload):
    return queuety.run_workflow(name, payload)


@app.task(name="legacy.price")
def price(quantity, unit=5, *, discount=0):
    return quantity * unit - discount


@shared_task(name="legacy.label")
def label(total):
    return {"label": f"{total} EUR"}


@app.task(name="legacy.double")
def double(item, index):
    return [index, item * 2]


@app.task(name="legacy.broken")
def broken():
    raise ValueError("no such customer")


def flaky(name, **options):
    @app.task(name=f"legacy.{name}", bind=True, default_retry_delay=0.01, **options)
    def task(self, failures):
        if self.request.retries < failures:
            error = ConnectionError("gateway down")
            raise error if "autoretry_for" in options else self.retry(exc=error)
        return {"retries": self.request.retries}

    return task


@app.task(name="legacy.unbound", autoretry_for=(ConnectionError,), retry_kwargs={"countdown": 0.01})
def unbound(failures):
    if current_task.request.retries < failures:
        raise ConnectionError("gateway down")
    return {"retries": current_task.request.retries}


@app.task(name="legacy.patient", bind=True)
def patient(self):
    raise self.retry(countdown=3600)


class InContext(Task):
    """As Flask apps wrap their tasks."""

    max_retries = 3

    def __call__(self, *args, **kwargs):
        return {**self.run(*args, **kwargs), "wrapped": True}


@app.task(name="legacy.queued", queue="queued")
def queued():
    return None


@app.task(name="legacy.routed")
def routed():
    return None


class Prepared(Task):
    def before_start(self, task_id, args, kwargs):
        self.request.tenant = kwargs["tenant"].upper()


@app.task(name="legacy.prepared", bind=True, base=Prepared)
def prepared(self, tenant):
    return {"tenant": self.request.tenant}


@app.task(name="legacy.replacing", bind=True)
def replacing(self):
    raise self.replace(price.s(4))


def register(name, task, max_attempts=3):
    queuety.register_workflow(queuety.workflow(name).max_attempts(max_attempts).then(queuety.task_step(task)))


queuety.register_workflow(
    queuety.workflow("quote")
    .then(queuety.task_step(price, result_key="total"))
    .then(queuety.task_step(label))
    .then(queuety.task_step(price))
)
queuety.register_workflow(queuety.workflow("double").for_each("items", queuety.task_step(double), "doubled"))
for task in (broken, patient, queued, routed, prepared, replacing):
    register(task.__name__, task)
for name, options in {
    "retry": {},
    "autoretry": {"autoretry_for": (ConnectionError,)},
    "one_retry": {"max_retries": 1},
    "one_autoretry": {"autoretry_for": (ConnectionError,), "retry_kwargs": {"max_retries": 1}},
    "endless": {"max_retries": None},
    "inherited": {"base": InContext},
}.items():
    register(name, task := flaky(name, **options))
    register(f"{name} of 6", task, max_attempts=6)
register("unbound of 6", unbound, max_attempts=6)
