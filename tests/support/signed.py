"""The site's app with Celery's message signing. As a script, it dispatches a fan-out."""

from tests.app import fanning
from tests.support.site_app import app, queuety

app.setup_security()

if __name__ == "__main__":
    print(queuety.workflow("signed").for_each("items", fanning.echo).dispatch({"items": [1, 2]}))
