"""Launches kernels: from Inductor's generated code, or directly."""
