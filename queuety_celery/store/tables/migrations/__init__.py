"""Alembic migrations. They only add, and each can be repeated after a crash: DDL is not atomic."""
