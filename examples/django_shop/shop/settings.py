"""For trying things out on your own machine. The order views have no login, so do not serve this to others.

It needs no server. For MySQL or MariaDB, set DB_NAME and the other DB_ variables; for a broker, BROKER_URL.
"""

from importlib.util import find_spec
from os import environ
from pathlib import Path

import pymysql

if not find_spec("MySQLdb"):
    pymysql.install_as_MySQLdb()

FOLDER = Path(environ.get("SHOP_FOLDER", Path(__file__).parents[1]))

DEBUG = True
SECRET_KEY = "an example, and no secret"
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
USE_TZ = True
STATIC_URL = "static/"

INSTALLED_APPS = [
    *(
        f"django.contrib.{app}"
        for app in ("admin", "auth", "contenttypes", "sessions", "messages", "staticfiles")
    ),
    "queuety_celery.contrib.django",
    "orders",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

# A worker writes too, and SQLite lets a transaction wait for another only if it asks for the lock first.
SQLITE = {
    "ENGINE": "django.db.backends.sqlite3",
    "NAME": FOLDER / "shop.db",
    "OPTIONS": {"transaction_mode": "IMMEDIATE"},
}
MYSQL = {
    "ENGINE": "django.db.backends.mysql",
    "HOST": environ.get("DB_HOST", "127.0.0.1"),
    "PORT": environ.get("DB_PORT", "3306"),
    "NAME": environ.get("DB_NAME"),
    "USER": environ.get("DB_USER", "root"),
    "PASSWORD": environ.get("DB_PASSWORD", ""),
}
DATABASES = {"default": MYSQL if "DB_NAME" in environ else SQLITE}

CELERY_BROKER_URL = environ.get("BROKER_URL", f"sqla+sqlite:///{FOLDER / 'broker.db'}")
CELERY_QUEUETY_LEASE_SECONDS = 15
