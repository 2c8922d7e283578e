"""One file for each conversion, and the casts that they share."""
