"""transformers' checkpoints: the formats that others read and write. transformers is imported at first use."""
