"""The edge: it drafts with a small model and streams the target's text."""
