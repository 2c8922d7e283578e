"""Programs over rows and columns, and what writes their Triton."""
