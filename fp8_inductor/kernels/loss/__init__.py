"""The output head's loss and its gradient: references, kernels, and the ops that stand for them."""
