"""Neural rankers as they are served: an encoding of the features, then an ONNX graph."""
