"""A pair's acceptance, from both models' distributions along the target's own answers, so with no sampling noise."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
from tokenizers import Tokenizer

from cloud_verifier.backends import Backend, BackendOptions, Rows, chain, choice
from edge_runtime.draft.worker import DraftSettings, DraftWorker, encode_for_draft
from edge_runtime.drafting.timing import Timing
from edge_runtime.options import Options
from edge_runtime.target import Target
from sqs_bench.journal import Journal, Record
from sqs_bench.precision import with_int8_on_cpu
from sqs_bench.prompts import BenchPrompt, full_sampling
from sqs_bench.report import BenchmarkReport, Section
from sqs_core.drafting.foreign import ForeignTree
from sqs_core.drafting.tree import Tree
from sqs_core.errors import InputError
from sqs_core.method.lattice import quantise
from sqs_core.method.noise import draw, position_key
from sqs_core.method.sampling import Floats, Ids, distribution
from sqs_core.model.prefix import shared_prefix
from sqs_core.model.store import obtain
from sqs_core.vocabulary import coverage, fingerprint, spellings
from sqs_core.wire.messages import Open

_METHOD = (
    "Acceptance is the probability that a token drawn from what c-sqs sends is accepted, as a mean over the positions "
    "of the target's answers. The ceiling is the sum of min(p, q) over the tokens that both models have, where the "
    "draft reads the whole text by its own tokenizer, and q is renormalised over those tokens and not quantised."
)


@dataclass(frozen=True)
class Acceptance:
    draft: str
    target: str
    prompts: Mapping[int, BenchPrompt]  # By seed.
    max_tokens: int
    temperature: float
    shuffle: bool

    async def run(self, journal: Journal, threads: int | None) -> BenchmarkReport:
        backend = choice.load(with_int8_on_cpu(BackendOptions(self.target, threads=threads)))
        backend.reserve()
        target = Target(backend.info, Tokenizer.from_str(backend.tokenizer_json))
        draft = _ScoredDraft(obtain(self.draft), DraftSettings(threads=threads), Timing())
        shuffled, new_ids = shuffle_ids(target) if self.shuffle else (None, np.arange(0))

        async def measure(seed: int, prompt: BenchPrompt) -> Record:
            given = {"seed": seed, "max_tokens": self.max_tokens, "scheme": "c-sqs", **full_sampling(self.temperature)}
            options = Options.given({**prompt.options, **given})
            opening = options.opening(target.info, target.encode(prompt.text, options))
            answer, p = zip(*_answer(backend, opening), strict=True)
            figures = {
                "acceptance": list(draft.acceptance(target, prompt, options, answer, p)),
                "ceiling": list(draft.ceiling(target, prompt, options, answer, p)),
            }
            if shuffled:
                moved = [row[np.argsort(new_ids)] for row in p]
                renamed = new_ids[list(answer)].tolist()
                figures["shuffled"] = list(draft.acceptance(shuffled, prompt, options, renamed, moved))
            count = min(map(len, figures.values()))  # The text may pass the draft's context.
            return {"kind": prompt.kind, "positions": count} | {name: sum(row[:count]) for name, row in figures.items()}

        tasks = [(f"prompt {seed + 1}", partial(measure, seed, prompt)) for seed, prompt in self.prompts.items()]
        if not (records := [each for each in await journal.complete(tasks) if each["positions"]]):
            raise InputError(
                f"every prompt passes the draft's context of {draft.info.context_length}: use shorter prompts"
            )
        kinds = {each["kind"]: [other for other in records if other["kind"] == each["kind"]] for each in records}
        table = [_row(kind, group) for kind, group in [*kinds.items(), ("all", records)]]
        alone = await draft.as_target()
        facts = {
            "draft": f"{draft.info.model} in {draft.info.precision}",
            "target": f"{target.info.model} in {target.info.precision}",
            "the target's tokens that the draft has": f"{coverage(alone.tokenizer, target.tokenizer):.0%}",
        }
        return BenchmarkReport("Acceptance", facts, [Section("Acceptance", _METHOD, table)], {"records": records})


class _ScoredDraft(DraftWorker):
    def acceptance(
        self, target: Target, prompt: BenchPrompt, options: Options, answer: Sequence[int], p: Sequence[Floats]
    ) -> Iterator[float]:
        """By the trees that the edge drafts with."""
        opening = options.opening(target.info, target.encode(prompt.text, options))
        text = self._read(target, opening, prompt.text, options)
        tree = self._tree(opening) if text is None else ForeignTree(opening, self._tree(text.opening(opening)), text)
        sparsifier = options.chosen_sparsifier()
        for token, row in zip(answer, p, strict=True):
            while tree.root.logits is None and tree.fits(tree.root):
                tree.expand([tree.root])
            if tree.error:
                raise tree.error
            if tree.root.logits is None:
                return
            q = distribution(tree.root.logits, opening.sampling)
            lattice, _ = quantise(q, sparsifier.select(q), opening.resolution)
            sparsifier.commit(1)
            yield sum(min(lattice.probability(each), float(row[each])) for each in lattice.ids)
            tree.commit([token])

    def ceiling(
        self, target: Target, prompt: BenchPrompt, options: Options, answer: Sequence[int], p: Sequence[Floats]
    ) -> Iterator[float]:
        """It uses none of the edge's translation, which it is there to judge."""
        own = spellings(self._tokenizer)
        theirs = spellings(target.tokenizer)
        vocabulary = self.info.vocabulary
        ids = {data: token for token, data in theirs.items() if token < target.info.vocabulary.size}
        shared = {token: ids[data] for token, data in own.items() if data in ids and token < vocabulary.size}
        shared |= dict(zip(vocabulary.end_tokens, target.info.vocabulary.end_tokens, strict=False))
        own_ids, their_ids = np.array(list(shared.items())).T
        model = self._decoders.new_model(vocabulary.size, False)
        start = encode_for_draft(self._alone, target, prompt.text, options) or []
        whole = self._alone.encoder.encode_text(target.tokenizer.decode(list(answer)))
        counts = {size: count for count, size in enumerate(accumulate((len(own[t]) for t in whole), initial=0))}
        cached: list[int] = []
        for index, size in enumerate(accumulate((len(theirs[token]) for token in answer[:-1]), initial=0)):
            if size in counts:
                text = start + whole[: counts[size]]
            else:  # The position lies inside one of the draft's tokens.
                text = start + self._alone.encoder.encode_text(target.tokenizer.decode(list(answer[:index])))
            if not start or len(text) >= self.info.context_length:
                return
            model.keep(kept := min(shared_prefix(cached, text), len(text) - 1), [])
            logits = np.asarray(model.run(text[kept:], 1, False, None))[0]
            cached = text
            q = np.bincount(their_ids, distribution(logits[own_ids], options.sampling({})), len(p[index]))
            yield float(np.minimum(q, p[index]).sum())

    def _tree(self, opening: Open) -> Tree:
        tree = Tree(opening, self.info.context_length)
        tree.start(opening, repeatable=False)
        tree.model = self._decoders.new_model(opening.vocabulary, False)
        return tree


def shuffle_ids(target: Target) -> tuple[Target, Ids]:
    """The same strings under other ids, and each old id's new one. Added tokens stay where they are."""
    vocabulary = target.info.vocabulary
    added = {token.id for token in vocabulary.added_tokens}
    fields = json.loads(target.tokenizer.to_str())
    if not isinstance(words := fields["model"]["vocab"], dict):
        raise InputError("--shuffle needs a target with a BPE tokenizer")
    ordinary = sorted(token for token in words.values() if token not in added and token < vocabulary.size)
    new_ids = np.arange(vocabulary.size)
    new_ids[ordinary] = np.random.default_rng(0).permutation(ordinary)
    words |= {word: int(new_ids[token]) for word, token in words.items() if token < vocabulary.size}
    tokenizer = Tokenizer.from_str(json.dumps(fields))
    vocabulary = replace(vocabulary, fingerprint=fingerprint(tokenizer, added))
    return Target(replace(target.info, vocabulary=vocabulary), tokenizer), new_ids


def _answer(target: Backend, opening: Open) -> Iterator[tuple[int, Floats]]:
    """Each token of the target's answer, with the distribution that it was drawn from."""
    cache = target.open()
    text = list(opening.tokens)
    start = 0
    while len(text) < opening.max_length:
        tokens = text[start : start + target.chunk]
        scored = int(start + len(tokens) == len(text))
        (draws,) = target.run([Rows(cache, text, start, tokens, chain(scored), range(scored), top=opening.vocabulary)])
        start += len(tokens)
        if scored:
            ids, log_probabilities = draws.top(0)
            logits = np.full(opening.vocabulary, -np.inf, np.float32)
            logits[ids] = log_probabilities
            p = distribution(logits, opening.sampling)
            text.append(draw(p, position_key(opening.seed, len(text))))
            yield text[-1], p
            if text[-1] in target.info.vocabulary.end_tokens:
                break
    target.release(cache)


def _row(kind: str, records: Sequence[Record]) -> dict[str, str]:
    total = {name: sum(each[name] for each in records) for name in records[0].keys() - {"kind"}}

    def ratio(name: str, to: str) -> str:
        return f"{total[name] / total[to]:.1%}" if total[to] else "n/a"

    row = {"kind": kind, "positions": str(total["positions"]), "acceptance": ratio("acceptance", "positions")}
    row |= {"ceiling": ratio("ceiling", "positions"), "of the ceiling": ratio("acceptance", "ceiling")}
    if "shuffled" in total:
        row |= {"ids shuffled": ratio("shuffled", "positions"), "kept": ratio("shuffled", "acceptance")}
    return row
