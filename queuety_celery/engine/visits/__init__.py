"""One file for each outcome that takes time. Each has a ``start``, and some a ``check`` or a ``stop``."""
