"""Finds linears, norms, softmax and activations. A matcher changes nothing."""
