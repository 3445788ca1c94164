"""What callers ask for: dispatch, signals, control, rewinding, export and purging."""
