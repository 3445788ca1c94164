"""Makes a worker a Django process, whose transactional steps commit on the ORM's connection."""

import django
import pymysql
from django.conf import settings
from django.db import models
from sqlalchemy import make_url


def set_up(database_url):
    """Returns the function that stores a payment."""
    url = make_url(database_url)
    pymysql.install_as_MySQLdb()
    database = {
        "NAME": url.database,
        "USER": url.username,
        "PASSWORD": url.password or "",
        "HOST": url.host,
        "PORT": url.port,
    }
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.mysql", **database}},
        INSTALLED_APPS=["queuety_celery.contrib.django"],
        LOGGING_CONFIG=None,
    )
    django.setup()

    class Payment(models.Model):
        run_id = models.BigIntegerField()
        request = models.CharField(max_length=36)
        call_id = models.CharField(max_length=32, primary_key=True)

        class Meta:
            app_label, db_table, managed = "chaos", "payments", False

    return lambda row: Payment.objects.create(**row)
