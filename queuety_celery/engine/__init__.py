"""What happens next in a run. It knows nothing of Celery, and reads no events."""
