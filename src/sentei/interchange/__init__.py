"""PyTorch to graph, ONNX to graph, and graph to ONNX."""
