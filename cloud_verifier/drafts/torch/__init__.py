"""Drafts on a torch device. A step for all requests is one graph replay, and one copy back to the host."""
