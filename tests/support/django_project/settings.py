import json
import os

import pymysql

if os.environ["SHOP_DRIVER"] == "pymysql":
    pymysql.install_as_MySQLdb()

from shop.settings import *  # noqa: F403
from shop.settings import DATABASES, INSTALLED_APPS

INSTALLED_APPS = [*INSTALLED_APPS, "tests.support.django_project"]

# Connections that Django keeps for ever are the ones that go stale.
DATABASES["default"] |= {"CONN_MAX_AGE": None, **json.loads(os.environ.get("SHOP_DATABASE", "{}"))}
if DATABASES["default"]["ENGINE"].endswith("mysql"):
    DATABASES["elsewhere"] = {**DATABASES["default"], "NAME": "information_schema"}
    DATABASES["narrow"] = {**DATABASES["default"], "OPTIONS": {"charset": "utf8", "sql_mode": ""}}
    DATABASES["snapshot"] = {**DATABASES["default"], "OPTIONS": {"isolation_level": "repeatable read"}}

DATABASES["default"]["ATOMIC_REQUESTS"] = True
if routed := os.environ.get("SHOP_ROUTED_DATABASE"):
    DATABASES["routed"] = {**DATABASES["default"], "NAME": routed}
    DATABASE_ROUTERS = ["tests.support.django_project.routers.OrdersElsewhere"]

ROOT_URLCONF = "tests.support.django_project.urls"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
ALLOWED_HOSTS = ["testserver"]
CELERY_QUEUETY_LEASE_SECONDS = int(os.environ.get("SHOP_LEASE", "15"))
CELERY_QUEUETY_POLL_SECONDS = 0.05
CELERY_QUEUETY_URL = os.environ.get("SHOP_QUEUETY_URL")
