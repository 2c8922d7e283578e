"""Whole workflows on unmodified models, and the recipes in docs/ that describe them."""
