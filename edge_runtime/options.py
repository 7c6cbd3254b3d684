"""A request's options once they are checked, and the `Open` that they make."""

import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from edge_runtime import defaults
from edge_runtime.keywords import KEYWORDS, Keywords, OptionError, blaming
from sqs_core.errors import InputError, check_range
from sqs_core.method.lattice import MAX_RESOLUTION
from sqs_core.method.sampling import Sampling
from sqs_core.method.sparsify import Conformal, Sparsifier, TopK
from sqs_core.wire.info import Info
from sqs_core.wire.messages import MAX_LOGPROBS, MAX_ROUND, MAX_TEXT, MAX_VOCABULARY, Mode, Open

SAMPLING = tuple(each.name for each in fields(Sampling) if each.name != "logit_bias")  # What a checkpoint may set.
_PROTOCOL_RANGES = {
    "logprobs": (0, MAX_LOGPROBS),
    "keep": (1, MAX_VOCABULARY),
    "resolution": (1, MAX_RESOLUTION),
    "draft_length": (1, MAX_ROUND),
}


class Options(Keywords):
    @classmethod
    def given(cls, options: Mapping[str, Any]) -> "Options":
        if unknown := options.keys() - KEYWORDS.keys():
            raise InputError(f"there is no option {min(unknown)!r}: docs/python.md lists them")
        return cls(**options)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in (*SAMPLING, *_PROTOCOL_RANGES):
            if (value := getattr(self, name)) is not None:
                with blaming(name, value):
                    Sampling(**{name: value}) if name in SAMPLING else check_range(name, value, *_PROTOCOL_RANGES[name])
        with blaming("logit_bias", self.logit_bias):
            self.sampling({})
        if self.min_tokens > (self.max_tokens or self.min_tokens):
            raise OptionError("min_tokens", "min_tokens must be at most max_tokens")
        if self.logprobs is not None and (self.fallback or not self.scheme.uses_cloud):
            raise OptionError("logprobs", "logprobs are the target's, so the draft cannot write alone with them")

    def sampling(self, checkpoint: Mapping[str, float]) -> Sampling:
        """Each setting is the request's own, or else the checkpoint's, or else our default."""
        settings: dict[str, Any] = {"temperature": defaults.TEMPERATURE}
        settings |= {name: checkpoint[name] for name in SAMPLING if name in checkpoint}
        settings |= {name: value for name in SAMPLING if (value := getattr(self, name)) is not None}
        biases = sorted((int(token), float(bias)) for token, bias in self.logit_bias.items())
        return Sampling(**settings, logit_bias=tuple(biases))

    @property
    def must_repeat(self) -> bool:
        """Whether the text must repeat, so that nothing which can change it may depend on a clock."""
        return self.seed is not None if self.repeatable is None else self.repeatable

    def chosen_sparsifier(self) -> Sparsifier:
        if self.sparsifier is not None:
            return self.sparsifier
        if (kind := self.scheme.sparsifier) == "conformal":
            return Conformal(self.alpha, self.eta, self.beta)
        return _imported(kind) if ":" in kind else TopK(None if kind == "dense" else self.keep)

    def opening(self, info: Info, prompt: Sequence[int], *, grammar: str = "", check: bool = False) -> Open:
        """With `check`, the verifier's info must still be `info`."""
        if grammar and "grammar" not in info.features:
            name = "tool_choice" if self.json_schema is None else "json_schema"
            raise OptionError(name, f"this {name} needs a grammar, which the verifier lacks: upgrade sqs-sd there")
        if self.logprobs is not None and "logprobs" not in info.features:
            raise OptionError("logprobs", "the verifier does not report logprobs: upgrade sqs-sd there")
        sampling = self.sampling(info.sampling)
        if sampling.logit_bias and (token := sampling.logit_bias[-1][0]) >= info.vocabulary.size:
            last = info.vocabulary.size - 1
            raise OptionError("logit_bias", f"logit_bias names token {token}, and the model's ids end at {last}")
        with blaming("stop_token_ids", self.stop_token_ids):
            for token in self.stop_token_ids:
                check_range("a token of stop_token_ids", token, 0, info.vocabulary.size - 1)
        greedy_repeats = sampling.temperature == 0 and "costly_repeats" not in info.features
        return Open(
            request_id=secrets.randbits(128),
            target=int(info.target, 16),
            mode=Mode[self.scheme.mode or "STREAM"],
            seed=secrets.randbits(53) if self.seed is None else self.seed,  # JSON keeps 53 bits exactly.
            vocabulary=info.vocabulary.size,
            resolution=self.resolution,
            max_length=min(len(prompt) + (self.max_tokens or MAX_TEXT), info.context_length),
            prompt_length=len(prompt),
            tokens=tuple(prompt),
            sampling=sampling,
            repeatable=self.must_repeat or (greedy_repeats and self.repeatable is None),
            ignore_eos=self.ignore_eos,
            digest=int(info.digest or "0", 16) if check else 0,
            cloud_hints=self.scheme.cloud_hints,
            full_stats="full_stats" in info.features,
            grammar=grammar,
            logprobs=self.logprobs,
        )


def _imported(name: str) -> Sparsifier:
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        made = resolve_name(name)()
    except Exception as error:  # Whatever the user's module raises.
        raise InputError(f"cannot load the sparsifier {name}: {type(error).__name__}: {error}") from error
    if not isinstance(made, Sparsifier):
        raise InputError(f"{name} is not a sparsifier: it needs the methods select, commit and rollback")
    return made
