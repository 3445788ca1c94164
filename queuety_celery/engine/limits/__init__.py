"""Slots: who holds them, who waits for them, and who is next."""
