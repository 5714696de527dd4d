"""The operator graph: shapes, rewrites, fusion, quantisation and the memory plan."""
