"""What both ends share: the maths, the wire format and the ONNX decoder."""
