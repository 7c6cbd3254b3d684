"""llama.cpp's own speculative decoding as a peer: both models in one process, on every core, with no network."""

import os
import re
import subprocess
from collections.abc import Collection, Sequence

from sqs_bench import machine
from sqs_bench.journal import Record
from sqs_core.errors import ModelError


def run(
    command: Sequence[str], cores: Collection[int], prompt: str, tokens: int, temperature: float, seed: int
) -> Record:
    """`command` is llama-speculative-simple with its models and its draft settings."""
    threads = ["-t", str(len(cores)), "-td", str(len(cores))]
    sampling = ["--temp", str(temperature), "--top-k", "0", "--top-p", "1", "--min-p", "0", "--seed", str(seed)]
    own = machine.cores()
    machine.pin(os.getpid(), cores)  # The child inherits this.
    try:
        arguments = [*command, *threads, *sampling, "-n", str(tokens), "--no-escape", "-p", prompt]
        done = subprocess.run(arguments, capture_output=True, text=True, errors="replace", check=False)
    finally:
        machine.pin(os.getpid(), own)
    if not (found := re.search(r"decoded +(\d+) tokens in +([\d.]+) seconds", done.stderr)):
        raise ModelError(f"llama.cpp printed no speed: {done.stderr[-300:]}")
    return {"decoded": int(found[1]), "decode_s": float(found[2])}
