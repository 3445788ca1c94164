"""As the backends for cloud logins do, this asks for a password at each connection."""

import os
from pathlib import Path

from django.db.backends.mysql import base


class DatabaseWrapper(base.DatabaseWrapper):
    def get_connection_params(self):
        return {**super().get_connection_params(), "password": Path(os.environ["SHOP_TOKEN"]).read_text()}
