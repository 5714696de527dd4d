"""The work of each command. Only `demo`, `shrink`, and `inspect` of a PyTorch model load torch."""
