"""Decides what runs in FP8, under which scales, and what backward keeps. Nothing here changes the graph."""
