"""One file for each kind of step. The builder imports them all, which makes them readable when stored."""
