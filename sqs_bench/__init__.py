"""The demo and the benchmarks."""

__all__: list[str] = []  # Only edge_runtime has a public Python API.
