"""A graph before and after each pass."""
