"""The FP8 ops, their plain-torch references, and the Triton code that runs them on a GPU."""
