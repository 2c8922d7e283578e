"""Plans for one layer of each well-known model, at its published width, on fake tensors."""
