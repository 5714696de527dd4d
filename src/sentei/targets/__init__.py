"""Where a graph runs: the host JIT, a C package, an emulated Cortex-M."""
