"""Defaults, in a module that imports nothing so that --help is quick. docs/paper.md gives their grounds."""

CLOUD = "http://127.0.0.1:8765"
MAX_TOKENS = 256
TEMPERATURE = 0.7
PATIENCE_S = 30.0
DRAFT_CACHE_MB = 512

KEEP = 8
RESOLUTION = 32
BUDGET = 5000
ALPHA = 0.05
ETA = 0.01
BETA = 0.02
