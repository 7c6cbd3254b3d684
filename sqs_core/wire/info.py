"""The body of GET /v1/info."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from sqs_core.vocabulary import Vocabulary
from sqs_core.wire.messages import VERSION


@dataclass(frozen=True)
class Info:
    """The target as it is served. Replicas with the same `target` give the same distribution."""

    model: str
    precision: str
    runtime: str
    context_length: int
    target: str  # 16 hex digits.
    vocabulary: Vocabulary
    sampling: Mapping[str, float] = field(default_factory=dict)  # The checkpoint's own, by the names of `Sampling`.
    draft: str = ""  # The name of the verifier's own draft, if it has one.
    protocol_versions: tuple[int, ...] = (VERSION,)
    limits: Mapping[str, float] = field(default_factory=dict)
    tokenizer_sha256: str = ""  # Of the body of GET /v1/tokenizer.
    digest: str = ""  # 16 hex digits, which change with anything here that shapes an edge's request or its result.
    features: tuple[str, ...] = ()  # Such as "grammar", which an Open may then ask for. docs/protocol.md lists them.

    @property
    def longest_prompt(self) -> int:
        return int(self.limits.get("prompt_tokens", self.context_length - 1))

    def with_digest(self, tokenizer_json: bytes) -> "Info":
        """Replicas that differ only in their runtime, or in limits on load, get the same digest."""
        sha256 = hashlib.sha256(tokenizer_json).hexdigest()
        covered = [
            sha256,
            asdict(self.vocabulary),
            self.model,
            self.precision,
            self.context_length,
            self.longest_prompt,
            dict(self.sampling),
        ]
        digest = int(hashlib.sha256(json.dumps(covered, sort_keys=True).encode()).hexdigest()[:16], 16)
        return replace(self, tokenizer_sha256=sha256, digest=f"{digest or 1:016x}")  # In Open, 0 asks for no check.

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Info":
        """Unknown keys are left out, so that a later verifier may add some."""
        return cls(
            model=str(fields["model"]),
            precision=str(fields["precision"]),
            runtime=str(fields["runtime"]),
            context_length=int(fields["context_length"]),
            target=f"{int(fields['target'], 16) % 2**64:016x}",
            vocabulary=Vocabulary.from_json(fields["vocabulary"]),
            sampling=dict(fields.get("sampling", {})),
            draft=str(fields.get("draft", "")),
            protocol_versions=tuple(map(int, fields["protocol_versions"])),
            limits=dict(fields["limits"]),
            tokenizer_sha256=bytes.fromhex(fields.get("tokenizer_sha256", "")).hex(),
            digest=bytes.fromhex(fields.get("digest", ""))[:8].hex(),
            features=tuple(map(str, fields.get("features", ()))),
        )
