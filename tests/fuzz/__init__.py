"""A differential fuzzer for the GPU path. docs/testing.md says how to run it."""
