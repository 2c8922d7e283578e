"""Benchmarks. `python -m bench --help` describes the one that times whole steps."""
