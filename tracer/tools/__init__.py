"""Tools that a person runs by hand. They need no run."""
