"""Bundles on disk, and the decoder that runs them."""
