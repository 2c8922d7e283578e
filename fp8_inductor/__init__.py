"""FP8 for unmodified PyTorch models."""
