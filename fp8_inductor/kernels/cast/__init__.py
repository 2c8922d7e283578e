"""The kernels that make FP8 operands and their scales."""
