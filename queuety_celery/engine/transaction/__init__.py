"""The one write path: a run is locked, changed and saved with its events and jobs."""
