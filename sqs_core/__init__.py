"""What both ends share. Start with `method` and `wire`."""

__all__: list[str] = []  # Only edge_runtime has a public Python API.
