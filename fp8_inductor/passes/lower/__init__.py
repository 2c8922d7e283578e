"""Replaces the FP8 ops, and the regions of the graph around them, with kernels."""
