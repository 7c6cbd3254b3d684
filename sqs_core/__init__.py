"""What both ends share: the maths, the wire format and the ONNX decoder."""

__all__: list[str] = []  # Only edge_runtime has a public Python API.
