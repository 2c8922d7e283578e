"""What the tests share: ways to run the backend without a GPU or a C++ compiler, and the yardstick."""
