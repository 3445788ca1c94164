"""The duties of the relay's loop that change runs or limits, one to a file."""
