"""Every module here is imported, and its marked handlers registered, on every site."""
