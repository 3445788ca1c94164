"""The one adapter that calls the host's Celery tasks, for canvases and ``task_step`` alike."""
