"""Turns a Hugging Face checkpoint into a bundle."""

__all__: list[str] = []  # Only edge_runtime has a public Python API.
