"""Replies recorded from a real vLLM. Run as a program, this stands in for the engine's process and serves them."""

import json
import sys
from pathlib import Path

RECORDING = Path(__file__).with_name("recorded_vllm.jsonl")
TARGET, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, SEEDED, LENGTH = "The three primary colours of light are", {"seed": 1, "temperature": 0.9}, 10


def read():
    """The engine's first line, and then each pass as its orders and its replies."""
    facts, *passes = map(json.loads, RECORDING.read_text().splitlines())
    return facts, passes


def rows_by_text(passes):
    rows = {}
    for orders, replies in passes:
        for order, reply in zip(orders, replies, strict=True):
            for back, row in enumerate(reversed(reply["rows"])):
                text = tuple(order["tokens"][: len(order["tokens"]) - back])
                rows[text] = max(row, rows.get(text, row), key=lambda each: len(each[0]))
    return rows


def main():
    facts, passes = read()
    rows = rows_by_text(passes)
    # A row after a wrong guess is run and never read. Should one be read, its token is plainly wrong.
    unknown = list(range(200)), [-50.0 * rank for rank in range(200)]
    print(json.dumps(facts), flush=True)
    for line in sys.stdin:
        replies = []
        for order in json.loads(line):
            tokens = order["tokens"]
            found = [rows.get(tuple(tokens[: len(tokens) - back]), unknown) for back in range(order["scored"])]
            cut = [[part[: order["width"]] for part in row] for row in reversed(found)]
            replies.append({"reused": order["start"], "rows": cut})
        print(json.dumps(replies), flush=True)


if __name__ == "__main__":
    main()
