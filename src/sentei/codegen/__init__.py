"""The typed kernel builder, what a machine offers it, and the printers that turn its output into LLVM IR or C."""
