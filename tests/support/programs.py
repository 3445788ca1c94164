"""Finds the server programs, or says how to get them."""

import os
import shutil
import subprocess
from functools import cache
from importlib.util import find_spec
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
MYSQL_PREFIX = CACHE / "queuety_celery" / "mysql-8.4"
PROMTOOL = CACHE / "queuety_celery" / "promtool"


class MissingServer(Exception):
    pass


def search_path():
    # Debian keeps servers in sbin, which is not on an ordinary user's PATH.
    return [*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"]


def find_program(name, debian_package):
    if found := shutil.which(name, path=os.pathsep.join(search_path())):
        return found
    raise MissingServer(f"{name} is not installed: apt-get install {debian_package}")


@cache
def find_mysqld():
    if chosen := os.environ.get("QUEUETY_TEST_MYSQLD"):
        if not is_mysql(chosen):
            raise MissingServer(f"QUEUETY_TEST_MYSQLD is {chosen}, which is not MySQL's mysqld")
        return chosen
    for folder in [*search_path(), MYSQL_PREFIX / "bin"]:
        if is_mysql(candidate := str(Path(folder) / "mysqld")):
            return candidate
    raise MissingServer(
        "MySQL is not installed: set QUEUETY_TEST_MYSQLD to its mysqld, or run "
        f"micromamba create -y -p {MYSQL_PREFIX} -c conda-forge mysql-server=8.4"
    )


def find_promtool():
    return shutil.which(PROMTOOL) or find_program("promtool", "prometheus")


def require_mysqlclient():
    # It needs a compiler, so `make test` does not insist on it.
    if not find_spec("MySQLdb"):
        raise MissingServer(
            "mysqlclient is not installed: apt-get install gcc libmariadb-dev pkg-config python3-dev, "
            "then .venv/bin/pip install mysqlclient"
        )


def is_mysql(program):
    # MariaDB installs a mysqld too, so only the version tells them apart.
    try:
        result = subprocess.run([program, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return "MariaDB" not in result.stdout
