"""What was converted and why, as plain records and their printing. Nothing here knows of graphs."""
