import gc

# Importing torch and tracing make millions of objects, and by default Python spends much of its time looking for cycles
# among them. Set here, this also holds for each program that a test starts with `python -m tests...`.
gc.set_threshold(100_000, 20, 20)
