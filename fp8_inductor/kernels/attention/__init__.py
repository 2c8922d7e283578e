"""8-bit attention: its reference, the casts of its operands, and its forward kernel."""
