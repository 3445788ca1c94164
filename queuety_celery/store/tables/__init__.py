"""The schema, its migrations, and its rows as the engine holds them."""
