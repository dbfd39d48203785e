"""Other people's files: ONNX networks, and VNN-LIB properties."""
