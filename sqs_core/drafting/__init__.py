"""Runs a draft model over a tree of tokens. It has no clock, and takes any model that scores a tree."""
