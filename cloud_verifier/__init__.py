"""The verifier: it runs the target and checks what edges propose."""

__all__: list[str] = []  # Only edge_runtime has a public Python API.
