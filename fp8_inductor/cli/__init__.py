"""The `fp8-inductor` command. `commands` and what it imports need no torch."""
