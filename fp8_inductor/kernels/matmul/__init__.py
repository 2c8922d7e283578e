"""The FP8 matmuls, and the choice among them."""
