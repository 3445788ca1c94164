"""Migrates, and runs the shop with a worker until Ctrl-C: ``python run.py [PORT]``."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import django
from django.contrib.auth import get_user_model
from django.core.management import call_command


def main(port="8000"):
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.settings")
    django.setup()
    call_command("migrate", verbosity=0)
    admin, _ = get_user_model().objects.get_or_create(username="admin", is_staff=True, is_superuser=True)
    admin.set_password(password := secrets.token_urlsafe(9))
    admin.save()
    command = [sys.executable, "-m", "celery", "-A", "shop", "--quiet", "worker", "--concurrency=1"]
    with subprocess.Popen(command, cwd=Path(__file__).parent, start_new_session=True) as worker:
        try:
            print(
                f"Log in at http://127.0.0.1:{port}/admin/ as admin, with the password {password}", flush=True
            )
            print("Add an order, record its payment, and follow its run under Workflows.", flush=True)
            call_command("runserver", port, use_reloader=False)
        finally:
            worker.terminate()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        main(*sys.argv[1:])
