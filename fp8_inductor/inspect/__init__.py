"""explain, audit and diff: they watch the passes, and decide nothing."""
