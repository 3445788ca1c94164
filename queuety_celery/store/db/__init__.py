"""Connections, pools, and telling one database error from another."""
