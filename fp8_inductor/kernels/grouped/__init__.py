"""The matmuls of a mixture of experts, on tokens that are sorted by expert."""
