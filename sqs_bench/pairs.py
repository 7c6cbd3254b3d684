"""Drafts and targets that are known to pair."""

REFERENCE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL = "distilbert/distilgpt2", "gpt2"
PAPER = "EleutherAI/gpt-neo-125m", "EleutherAI/gpt-neo-1.3B"
