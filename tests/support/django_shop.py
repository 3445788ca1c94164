"""The example Django project on a site's database and broker. Django is never set up in the test process."""

import importlib
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

from sqlalchemy import make_url

from tests.support.process import Process
from tests.support.programs import require_mysqlclient
from tests.support.site import PROJECT_ROOT

EXAMPLE = PROJECT_ROOT / "examples" / "django_shop"


class Shop:
    def __init__(self, site, driver="pymysql", **variables):
        if driver == "mysqlclient":
            require_mysqlclient()
        self.site = site
        self.driver = driver
        url = make_url(site.database_url)
        self.environment = {
            **site.environment(),
            "PYTHONPATH": os.pathsep.join([str(EXAMPLE), str(PROJECT_ROOT)]),
            "DJANGO_SETTINGS_MODULE": "tests.support.django_project.settings",
            "BROKER_URL": site.broker_url,
            "DB_HOST": url.host or "",
            "DB_PORT": str(url.port or ""),
            "DB_NAME": url.database,
            "SHOP_FOLDER": str(site.directory),
            "DB_USER": "root",
            "DB_PASSWORD": "",
            "SHOP_DRIVER": driver,
            **variables,
        }
        spawn = multiprocessing.get_context("spawn")
        self._caller = ProcessPoolExecutor(1, spawn, _set_up_django, (self.environment,))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._caller.shutdown()

    def call(self, name, *arguments, **options):
        """Run a function of ``django_project.callers`` in this shop's one long-lived Django process."""
        return self._caller.submit(_call, name, arguments, options).result(90)

    def manage(self, *words, **variables):
        return subprocess.run(
            [sys.executable, EXAMPLE / "manage.py", *map(str, words)],
            env={**self.environment, **variables},
            cwd=self.site.directory,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=90,
            check=False,
        )

    def start_worker(self, *args):
        """With one process, so that each step meets the connections that the one before left."""
        options = ["--concurrency=1", "--without-mingle", "--without-gossip", "--loglevel=INFO"]
        command = [sys.executable, "-m", "celery", "-A", "shop", "worker", *options, *args]
        worker = Process(command, self.site.directory / "worker.log", self.environment, self.site.directory)
        self.site.processes.append(worker)
        worker.wait_until(lambda: " ready." in worker.log())


def _set_up_django(environment):
    os.environ.update(environment)
    sys.path.insert(0, str(EXAMPLE))
    importlib.import_module("django").setup()


def _call(name, arguments, options):
    return getattr(importlib.import_module("tests.support.django_project.callers"), name)(
        *arguments, **options
    )
