"""Joins a draft to a target, and turns a prompt with its options into a request's opening message."""

import secrets
from dataclasses import dataclass, replace

from edge_runtime.cloud import Cloud
from edge_runtime.options import Options
from edge_runtime.text.prompt import Prompter
from edge_runtime.text.template import renderer
from sqs_core.errors import InputError, ModelError
from sqs_core.model.bundle import Bundle
from sqs_core.model.vocabulary import pair
from sqs_core.sampling import Sampling
from sqs_core.wire import messages as m
from sqs_core.wire.info import Info


class PromptTooLongError(InputError):
    """The prompt leaves no room for an answer."""


@dataclass(frozen=True)
class Pairing:
    """The model whose text is wanted, and a tokenizer that speaks its ids."""

    info: Info
    prompter: Prompter

    @classmethod
    async def with_cloud(cls, cloud: Cloud, draft: Bundle | None) -> "Pairing":
        info = await cloud.info()
        if info.vocabulary.chat_template:
            renderer.start()  # It gets ready while the tokenizer loads.
        if draft is None:
            return cls(info, Prompter(await cloud.tokenizer(), info.vocabulary))
        tokenizer = draft.tokenizer()
        try:
            return cls(info, Prompter(pair(tokenizer, draft.manifest.vocabulary, info.vocabulary), info.vocabulary))
        except ModelError as error:
            raise ModelError(
                f"{draft.manifest.source} cannot draft for {info.model}, as {error} "
                f"({draft.manifest.vocabulary.size} and {info.vocabulary.size} tokens): "
                f"use a small model with the tokenizer of {info.model}, such as the smallest of its family"
            ) from None

    @classmethod
    def alone(cls, draft: Bundle, context: int | None) -> "Pairing":
        manifest = draft.manifest
        longest = min(context or manifest.context, manifest.context, m.MAX_TEXT)
        info = Info(manifest.source, manifest.precision, "", longest, "0", manifest.vocabulary)
        return cls(info, Prompter(draft.tokenizer(), manifest.vocabulary))

    @property
    def longest_prompt(self) -> int:
        return int(self.info.limits.get("prompt_tokens", self.info.context_length - 1))

    def opening(self, tokens: list[int], options: Options) -> m.Open:
        info = self.info
        if len(tokens) > self.longest_prompt:
            raise PromptTooLongError(
                f"the prompt has {len(tokens)} tokens, and {info.model} takes at most {self.longest_prompt} "
                f"in its context of {info.context_length}: shorten it"
            )
        streams = options.scheme in ("cloud", "coupled") or (options.scheme == "auto" and options.clockless)
        return m.Open(
            request_id=secrets.randbits(128),
            target=int(info.target, 16),
            mode=m.Mode.STREAM if streams else m.Mode.EITHER if options.scheme == "auto" else m.Mode.ROUNDS,
            seed=secrets.randbits(53) if options.seed is None else options.seed,  # JSON keeps 53 bits exactly.
            vocabulary=info.vocabulary.size,
            resolution=options.resolution,
            max_length=min(len(tokens) + (options.max_tokens or m.MAX_TEXT), info.context_length),
            prompt_length=len(tokens),
            tokens=tuple(tokens),
            sampling=self._sampling(options),
            repeatable=options.clockless or (options.temperature == 0 and options.repeatable is None),
            ignore_eos=options.ignore_eos,
        )

    def _sampling(self, options: Options) -> Sampling:
        sampling, size = options.sampling, self.info.vocabulary.size
        if sampling.logit_bias and (token := sampling.logit_bias[-1][0]) >= size:
            raise InputError(f"logit_bias names token {token}, and the model's ids end at {size - 1}")
        if sampling.temperature and not sampling.top_k:
            sampling = replace(sampling, top_k=self.info.max_top_k)
        if reason := sampling.unsupported_reason(self.info.max_top_k):
            raise InputError(reason)
        return sampling
