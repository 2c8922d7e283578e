"""Linear weights stored once in FP8. docs/stored-weights.md describes the behaviour and the checkpoint format."""
