"""Users' values and the engine's: how they are checked, encoded and timed."""
