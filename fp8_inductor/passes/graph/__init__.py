"""Reading and building FX nodes."""
