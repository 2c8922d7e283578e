"""The error that FP8 makes on real data."""
