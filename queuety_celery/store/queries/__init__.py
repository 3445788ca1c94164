"""The statements, one file per table or concern. Functions take a connection and hold no rules."""
