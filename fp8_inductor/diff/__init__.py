"""What the passes changed in a graph: snapshots, their differences, and those as text or as a page."""
