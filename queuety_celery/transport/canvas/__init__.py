"""Celery canvases as ordinary definitions and handlers. It is imported when the first one is used."""
