"""The FP8 ops, their plain-torch twins, and the Triton code that runs them on a GPU."""
