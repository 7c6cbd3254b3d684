"""A trace is JSON Lines: a header with all that a verifier needs to know of the target, then one line an answer."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from sqs_bench.prompts import BenchPrompt
from sqs_core.errors import InputError
from sqs_core.wire.info import Info

TOP = 8
# Also recorded in every trace, so that a benchmark can load its draft without spending a prompt that it measures.
WARM_UP = BenchPrompt("Describe a harbour at dawn.", "warm-up", raw=False)
WARM_UP_SCHEMA = {"type": "object"}  # If any prompt has a schema, since each end's first grammar takes a second.
WARM_UP_SEED = 2**32
WARM_UP_TOKENS = 16

_FORMAT = 1
_START = b'{"sqs_trace": '


@dataclass(frozen=True)
class RecordedAnswer:
    prompt: BenchPrompt
    seed: int
    prompt_tokens: list[int]
    tokens: list[int]
    top_tokens: list[list[int]]  # [tokens, TOP]: the likeliest at each position,
    top_log_probabilities: list[list[float]]  # before the temperature and any mask apply.
    grammar: str = ""  # As the client sent it.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "RecordedAnswer":
        answer = cls(**{**fields, "prompt": BenchPrompt(**fields["prompt"])})
        if not 0 < len(answer.tokens) == len(answer.top_tokens) == len(answer.top_log_probabilities):
            raise ValueError("an answer's lists differ in length")
        return answer

    def line(self) -> bytes:
        return f"{json.dumps(asdict(self))}\n".encode()


@dataclass(frozen=True)
class Trace:
    info: Info
    tokenizer_json: str
    temperature: float
    max_tokens: int
    warm_up: RecordedAnswer
    answers: list[RecordedAnswer] = field(default_factory=list)  # Answer i has seed i.

    def write(self, path: Path) -> None:
        header = {
            "sqs_trace": _FORMAT,
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            "info": self.info.to_json(),
            "warm_up": asdict(self.warm_up),
            "tokenizer_json": self.tokenizer_json,
        }
        partial = path.with_name(f"{path.name}.partial")
        partial.write_bytes(b"".join([f"{json.dumps(header)}\n".encode(), *map(RecordedAnswer.line, self.answers)]))
        partial.replace(path)


def read_trace(path: Path) -> Trace:
    """A last line with no newline was cut short by the end of a recording, and is left out."""
    with path.open("rb") as file:
        if file.read(len(_START)) != _START:
            raise InputError(f"{path} is not a trace: make one with `sqs-bench record`")
        lines = (_START + file.read()).split(b"\n")[:-1]
    try:
        header, *answers = map(json.loads, lines)
        if header["sqs_trace"] == _FORMAT:
            return Trace(
                Info.from_json(header["info"]),
                str(header["tokenizer_json"]),
                float(header["temperature"]),
                int(header["max_tokens"]),
                RecordedAnswer.from_json(header["warm_up"]),
                list(map(RecordedAnswer.from_json, answers)),
            )
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged: record it again") from None
    raise InputError(f"{path} is a trace of another release of sqs-sd: record it again")
