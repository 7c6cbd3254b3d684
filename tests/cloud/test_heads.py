"""Drafts that read the target's hidden states. These run on the GPU where there is one."""

import logging
import shutil
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from cloud_verifier.backends import BackendOptions, Rows, chain
from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.backends.torch import TorchBackend, graphs
from cloud_verifier.backends.torch.pool import PAGE
from cloud_verifier.drafts import ANY_TOKEN, DraftRows
from cloud_verifier.drafts.choice import load_draft, load_target
from cloud_verifier.drafts.torch.mtp import MtpHead
from cloud_verifier.engine.caches import Caches, Scope
from cloud_verifier.engine.costs import DraftCosts, PassCosts
from cloud_verifier.engine.engine import Engine
from edge_runtime import Client
from parts import heads, tiny
from parts.graphs import Replays, census
from parts.peers import verifier
from parts.running import Gated, metric, serving
from parts.tables import opening
from parts.trees import assert_shortlists_match, path_to, random_tree
from sqs_core.errors import InputError, ModelError
from sqs_core.method.sampling import Sampling

SEEDED = {"seed": 1, "sampling": Sampling(temperature=0.5)}
KINDS = [*heads.OWN_HEADS, "dflash", "dflash as its authors publish it"]


@pytest.fixture(scope="module")
def files(pair, tmp_path_factory):
    """For a kind of head: the target's folder, what --draft names, and the judge."""

    @cache
    def made(kind):
        folder = tmp_path_factory.mktemp("head")
        if kind in heads.OWN_HEADS:
            judge = heads.Qwen35Judge if kind.startswith("qwen") else heads.MtpJudge
            return heads.with_own_head(folder, kind), None, judge(folder)
        if kind == "dflash":
            return pair.source, str(heads.dflash(folder)), heads.DFlashJudge(pair.source, folder)
        judge = heads.DFlashJudge(pair.source, heads.dflash(folder / "plain", layer_types=[heads.FULL] * 2))
        return pair.source, str(heads.as_its_authors_publish(shutil.copytree(folder / "plain", folder / "own"))), judge

    return made


def loaded(source, name=None, cap=0):
    options = BackendOptions(str(source), precision="fp32", backend="torch" if name in (None, "none") else "auto")
    backend = load_target(name, options)
    return backend, load_draft(name, options, backend, cap)


class Bench:
    """It plays the engine's part."""

    def __init__(self, source, name, judge):
        self.backend, self.head = loaded(source, name)
        self.backend.reserve(2**24)
        self.head.chunk = PAGE
        self.judge = judge
        self.rng = np.random.default_rng(0)

    def open(self, text, target_cache=None, cached=0):
        """A request whose first token, the last of `text`, has just been drawn."""
        rows = DraftRows(self.head.open(None, 0), target_cache or self.backend.open(), list(text), [()])
        for start in range(cached, len(text) - 1, 64):
            self.backend.run([Rows(rows.target_cache, rows.text, start, text[start : min(start + 64, len(text) - 1)])])
        return rows

    def run_pass(self, *batch):
        """Run a random tree for each, and accept a path of it that leaves rows to roll back."""
        size = self.backend.max_requests
        for first in range(0, len(batch), size):
            some = batch[first : first + size]
            trees = [random_tree(self.rng, r.target_cache, r.text, len(r.text) - 1, 6, 256) for r in some]
            for tree in trees:
                tree.parents = [-1, 0, 0, 2, 2, 4] if size > 1 else chain(6)
            self.backend.run(trees)
            for tree in trees:
                self.backend.keep(tree, path_to(tree, kept := int(self.rng.choice([0, 3, 4]))))
                tree.text.extend([*tree.guesses_to(kept), int(self.rng.integers(256))])

    def step(self, *batch, leaves=((),)):
        results = self.head.step([replace(rows, leaves=leaves) for rows in batch], nullcontext)
        self.check(batch, results)
        return results

    def check(self, batch, results):
        for rows, scores in zip(batch, results, strict=True):
            if scores.scored or scores.failure:
                assert_shortlists_match(scores, partial(self.judge, rows.text))


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_matches_its_judge_across_rollbacks_and_in_a_batch(files, kind):
    bench = Bench(*files(kind))
    batch = [bench.open(tiny.some_tokens(length, length)) for length in (2, PAGE - 4)]
    for passes in (1, 2):  # The engine may take no step between two.
        for _ in range(passes):
            bench.run_pass(*batch)
        if kind.startswith("dflash"):
            steps = [([()], [(ANY_TOKEN,) * ahead for ahead in range(9)])]
        else:
            steps = [([(4,)], [()]), ([(4, 1), (5,)], [(4,), (5,)]), ([(5, 6, 7), (8,)], [(5, 6), (8,)])]
        for leaves, scored in steps:
            assert [scores.scored for scores in bench.step(*batch, leaves=leaves)] == [scored] * 2


@pytest.mark.parametrize("kind", ["glm4_moe", "dflash"])
def test_what_it_has_read_goes_with_the_targets_cache(files, kind):
    bench = Bench(*files(kind))
    block = 10 if kind == "dflash" else 0
    text = tiny.some_tokens(PAGE + 20)
    first = bench.open(text)
    assert bench.step(first)[0][:2] == (PAGE + 19, 0)  # A long text is read only if the engine asks for that.
    assert bench.step(first, leaves=())[0].unread == 19
    assert bench.step(first)[0].rows == 19 + block
    bench.head.release(first.cache, park=True)

    # A text that parts from it takes the cache, and one that is resumed gets a step before it has had a pass.
    second = bench.open([*text[:50], 1, 2, 3], first.target_cache, cached=50)
    assert bench.step(second)[0].rows == 3 + block
    resumed = bench.open([*text[:40], 9], first.target_cache, cached=40)
    assert bench.step(resumed)[0].rows == 1 + block

    bench.backend.release(resumed.target_cache)  # It is evicted, and read again.
    resumed.target_cache = bench.open(resumed.text).target_cache
    assert bench.step(resumed)[0].rows == 40 + block


def test_the_engine_evicts_and_parks_a_heads_caches_with_the_targets_and_within_a_scope(trained):
    bench = Bench(trained, None, heads.MtpJudge(trained))
    backend, head = bench.backend, bench.head
    caches = Caches(backend, backend.reserve(2 * backend.cache_bytes(PAGE // 2)), 4)
    draft = head, DraftCosts({1: 0.004, 9: 0.005}, 0)
    engine = Engine(backend, PassCosts({1: 0.025, 101: 0.04}), caches, sources=(), draft=draft)

    def answer(scope, count, *prompts):
        """The last text, and the rows of its first step."""
        requests = [
            engine.admit(opening(tiny.SIZE, count, each, cloud_hints=True), Scope(0, scope)) for each in prompts
        ]
        rows = []
        while engine.requests:
            if step := engine.plan_step(0):
                step.run(nullcontext)
                bench.check(step.batch.values(), step.scores)
                engine.commit_step(step, 0.004)
                rows += [scores.rows for scores in step.scores]
            (plan := engine.plan(0)).run()
            engine.commit(plan, 0.025, 0)
            for request in requests:
                request.unsent.clear()
        return requests[-1].tokens, rows[0]

    text, _ = answer(1, 40, tiny.some_tokens(28, 1), tiny.some_tokens(28, 2))  # Both fit only while they are short.
    assert engine.totals.evictions > 0 == engine.steps.totals.failures
    assert answer(1, 4, [*text, 1, 2])[1] < 10 < len(text) < answer(2, 4, [*text, 1, 2])[1]


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
def test_caches_that_fit_the_budget_fit_the_pools_and_those_take_no_more(files, tmp_path, family):
    """Neither target's own cache grows in step with the head's."""
    if family == "mistral":
        backend, head = loaded(tiny.checkpoint(tmp_path, family, sliding_window=5), files("dflash")[1])
    else:
        backend, head = loaded(files(family)[0])
    assert head.weight_bytes > 0 and head.reserve() == 0
    for length, count in [(500, 1), (60, 3), (500, 1)]:
        budget = backend.reserve(count * backend.cache_bytes(length))
        pools = backend.states.storage[2 * PAGE :], head.network.pool.layers[0][2][2:]  # Two pages are for padding.
        assert sum(pool.nbytes for pool in pools) + count * backend.runner.cache_bytes(length) <= budget
        for _ in range(2):  # The second time, on the pages that were given back.
            caches = [backend.open() for _ in range(count)]
            for target_cache in caches:
                rows = DraftRows(head.open(None, 0), target_cache, [1] * length, ())
                backend.run([Rows(target_cache, rows.text, 0, rows.text[:64][:-1])])
                for start in range(63, length - 1, 64):
                    backend.run([Rows(target_cache, rows.text, start, rows.text[:-1][start : start + 64])])
                while not (scores := head.step([rows], nullcontext)[0]).scored:
                    assert not scores.failure
            for target_cache in caches:
                backend.release(target_cache)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "dflash"])
def test_a_step_is_one_replay_and_one_read_and_a_replayed_pass_keeps_states(files, kind, monkeypatch):
    monkeypatch.setattr(graphs, "RUNS_BEFORE_CAPTURE", 1)
    bench = Bench(*files(kind))
    batch = [bench.open(tiny.some_tokens(9, seed)) for seed in range(2)]
    bench.step(*batch)
    bench.head.network.graphs = graphs.Graphs(steps := Replays())
    bench.backend.runner.graphs = graphs.Graphs(passes := Replays())
    bench.rng = type("Steady", (), {"choice": lambda *_: 3, "integers": bench.rng.integers})()
    for turn in range(2):
        bench.run_pass(*batch)
        with census() if turn else nullcontext() as counted:
            results = bench.head.step(batch, nullcontext)
    bench.check(batch, results)
    assert all(scores.scored for scores in results)
    assert (steps.count, passes.count, counted.reads) == (1, kind == "dflash", ["cpu"])


@pytest.mark.parametrize("kind", ["deepseek_v3", "dflash"])
def test_a_head_takes_the_targets_precision(files, kind):
    source, name, _ = files(kind)
    options = BackendOptions(str(source), precision="bf16")
    backend = load_target(name, options)
    assert load_draft(name, options, backend) and backend.states.storage.dtype == torch.bfloat16


def test_a_head_in_fp8_is_scaled_block_by_block(files, tmp_path):
    source, _, judge = files("glm4_moe")
    backend = TorchBackend(BackendOptions(str(shutil.copytree(source, tmp_path / "m")), precision="fp32"))
    name = "model.layers.2.eh_proj.weight"
    scales = 2.0 ** -torch.arange(6).view(2, 3)  # For blocks of 48 × 48, some of them cut short.
    spread = torch.kron(scales, torch.ones(48, 48))[:64, :128]
    stored = (judge.generator.mtp_model.layers[0].eh_proj.weight.detach() / spread).to(torch.float8_e4m3fn)
    heads.edit_tensors(backend.checkpoint.folder, lambda tensors: tensors | {name: stored, f"{name}_scale_inv": scales})
    with pytest.raises(ModelError, match=r"eh_proj\.weight is quantised"):
        MtpHead(backend)
    backend.checkpoint.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [48, 48]}
    assert torch.equal(MtpHead(backend)._layer.eh_proj.weight.cpu(), stored.float() * spread)


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("change", "cap", "cause"),
    [
        (without("layers.2."), 0, "not in the checkpoint"),
        (without("hnorm"), 0, "lacks the tensor hnorm.weight"),
        (lambda tensors: tensors | {"model.layers.2.enorm.weight": torch.ones(3)}, 0, "size mismatch"),
        (lambda tensors: tensors | {"model.layers.2.enorm.weight": torch.full([64], torch.nan)}, 0, "NaN"),
        (dict, 2**17, "over half of --cache-mb"),
    ],
)
def test_a_checkpoints_own_head_that_cannot_be_used_is_a_line_in_the_log(files, tmp_path, caplog, change, cap, cause):
    heads.edit_tensors(source := shutil.copytree(files("glm4_moe")[0], tmp_path / "m"), change)
    with caplog.at_level(logging.WARNING):
        backend, head = loaded(source, cap=cap)
    (record,) = caplog.records
    assert head is None and "own head is not used" in record.message and cause in record.fields["cause"]
    backend.reserve(backend.runner.cache_bytes(9))
    (draws,) = backend.run([Rows(backend.open(), [5], 0, [5], chain(1), [0], Sampling(temperature=0))])
    assert [draws.token(0)] == tiny.greedy(source, [5], 1)


@pytest.mark.parametrize("cause", ["the KV cache needs at least", "NaN"])
def test_its_own_head_that_loads_and_then_cannot_start_leaves_the_verifier_as_without_it(files, caplog, cause):
    source = files("glm4_moe")[0]
    backend, head = loaded(source)
    cap = 2**22 if cause == "NaN" else head.weight_bytes + backend.cache_bytes(16) - 1
    head._layer.enorm.weight[0] = torch.nan
    with verifier(backend, make_draft=lambda _: head, cache_bytes=cap) as site:
        passes = site.connect().passes(site.open(4, sampling=Sampling(temperature=0), cloud_hints=True))
    (record,) = [each for each in caplog.records if "own head is not used" in each.message]
    assert cause in record.fields["cause"] and backend.states is None
    assert (site.info.draft, site.info.limits["cache_bytes"]) == ("", cap)
    assert [token for message in passes for token in message.tokens] == tiny.greedy(source, [0], 4, eos_token_id=None)


def test_its_own_head_is_the_default_on_a_cpu_too_unless_another_draft_is_named(files, pair, caplog):
    options = BackendOptions(str(files("glm4_moe")[0]), device="cpu")
    backend = load_target(None, options)
    assert load_draft("none", options, backend) is None
    assert load_draft(str(pair.draft), options, backend).name == "draft" and backend.states is None
    assert "own head" in load_draft("auto", options, backend).name
    other = OnnxBackend(pair.target, threads=1)
    assert load_draft(None, replace(options, backend="vllm"), other) is None
    assert "only --backend torch" in caplog.records[-1].fields["cause"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 32}, "a hidden size of 32, not 64"),
        ({"num_target_layers": 36}, "a depth of 36, not 2"),
        ({"vocab_size": 9}, "a vocabulary of 9"),
        ({"dflash_config": {"mask_token_id": 3, "target_layer_ids": [0, 2]}}, "reads layer 2"),
        ({"dflash_config": {"mask_token_id": 999, "target_layer_ids": [0, 1]}}, "mask token is 999"),
        ({"dflash_config": {}}, "has no mask_token_id"),
        ({"block_size": 100}, "block has 100 tokens"),
        ({"is_causal": True, "draft_vocab_size": tiny.SIZE}, "causal layers"),
        ({"num_hidden_layers": 1, "layer_types": [heads.FULL]}, "unknown tensor layers.1"),
        ({"architectures": ["LlamaForCausalLMEagle3"], "dflash_config": None}, "is an EAGLE head"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(files, tmp_path, changes, cause):
    source, name, _ = files(KINDS[-1])
    tiny.edit_config(drafter := shutil.copytree(name, tmp_path / "stranger"), **changes)
    with pytest.raises(ModelError, match=f"stranger .*{cause}"):
        loaded(source, str(drafter))


def test_a_target_on_another_backend_is_refused(files, pair):
    name = files("dflash")[1]
    for refuse in (
        partial(load_target, name, BackendOptions(str(pair.source), backend="vllm")),
        partial(load_target, name, BackendOptions(str(pair.target.folder))),
        partial(load_draft, name, BackendOptions(""), OnnxBackend(pair.target, threads=1)),
    ):
        with pytest.raises(InputError, match=r"is a DFlash drafter.*only --backend torch"):
            refuse()


def train(parameters, loss, steps):
    optimiser = torch.optim.Adam(parameters, 0.01)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.1, steps)
    for _ in range(steps):
        optimiser.zero_grad()
        loss().backward()
        optimiser.step()
        schedule.step()


def answers(backend, head, count, *settings):
    """Each answer's tokens, and its tokens a pass. The head is the only source of hints, and a pass is made slow."""
    slow = Gated(backend, delay=0.03)
    with verifier(slow, sources=(), make_draft=lambda _: head) as site:
        results = []
        for changes in settings:
            slow.delay = 0.03 * changes.get("cloud_hints", True)
            passes = site.connect().passes(site.open(count, **{"cloud_hints": True} | changes))
            tokens = [token for message in passes for token in message.tokens]
            results.append((tokens, len(tokens) / len(passes)))
        assert site.metric("sqs_draft_failures_total") == 0
    return results


@pytest.fixture(scope="module")
def trained(files, tmp_path_factory):
    """A checkpoint whose head transformers' module has learnt from random texts, none of which is asked for later."""
    source = shutil.copytree(files("glm4_moe")[0], tmp_path_factory.mktemp("trained") / "m")
    heads.edit_tensors(source, lambda old: {name: old[name] / (4 if "o_proj" in name else 1) for name in old})
    judge = heads.MtpJudge(source)
    target, module = judge.target.requires_grad_(False), judge.generator.mtp_model
    torch.manual_seed(0)
    texts = torch.randint(tiny.SIZE, (1024, 24))
    states = target.model(texts).last_hidden_state

    def loss():
        some = torch.randint(len(texts), (16,))
        hidden = module.forward_layer(0, states[some, :-1], torch.arange(1, 24)[None], None, texts[some, 1:])
        return (hidden - states[some, 1:]).square().mean()

    layer = module.layers[0].requires_grad_(True)
    train(layer.parameters(), loss, 200)
    names = {"mtp_block.": "", "post_norm": "shared_head.norm"}
    tensors = {name: tensor.detach() for name, tensor in layer.state_dict().items()}
    for old, new in names.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    tensors = {f"model.layers.2.{name}": tensor for name, tensor in tensors.items()}
    heads.edit_tensors(source, lambda old: without("layers.2.")(old) | tensors)
    return source


def test_a_trained_head_earns_tokens_and_changes_none(trained):
    (text, earned), (plain, one) = answers(*loaded(trained), 48, SEEDED, SEEDED | {"cloud_hints": False})
    assert text == plain and earned > 1.5 and one == 1


def test_one_seed_gives_one_text_with_no_draft_the_edges_a_head_or_both_and_when_the_head_fails(trained, pair):
    settings = {"seed": 3, "max_tokens": 12, "ignore_eos": True, "temperature": 0.5}

    def texts(url):
        with Client("", url) as bare, Client(pair.draft, url) as drafting:
            drafting.load_draft()
            runs = [(bare, "auto"), (drafting, "auto"), (drafting, "k-sqs")]
            return [client.generate("Hi", scheme=scheme, **settings).token_ids for client, scheme in runs]

    with serving(loaded(trained, "none")[0]) as url:
        plain, hinted, rounds = texts(url)
    backend, head = loaded(trained)
    with serving(slow := Gated(backend, delay=0.02), make_draft=lambda _: head) as url:
        assert texts(url) == [plain, plain, rounds] and hinted == plain
        assert metric(url, "sqs_accepted_hints_total", source="server_draft") > 0
        third = len(slow.passes) + 3
        slow.fault = lambda _: len(slow.passes) == third and head._layer.enorm.weight.fill_(torch.nan)
        with Client("", url) as client:
            assert client.generate("Hi", cache_scope="new", **settings).token_ids == plain
        assert metric(url, "sqs_draft_failures_total") == 1


def test_the_same_head_wired_one_position_out_does_not(trained, monkeypatch):
    """Each state is given its own token, in place of the one that follows."""
    rows = MtpHead.rows

    def shifted(head, cache, stop, leaves):
        made = rows(head, cache, stop, leaves)
        tokens = [[*cache.text, *path][-2] for path in made.scored] if made.scored != [()] else []
        return made._replace(segment=made.segment._replace(tokens=tokens or cache.text[made.segment.start : stop]))

    monkeypatch.setattr(MtpHead, "rows", shifted)
    ((_, earned),) = answers(*loaded(trained), 48, SEEDED)
    assert earned < 1.5


def test_a_dflash_drafter_that_knows_an_answer_by_heart_earns_whole_blocks(pair, tmp_path):
    judge = heads.DFlashJudge(pair.source, heads.dflash(tmp_path, block_size=6, layer_types=[heads.FULL] * 2))
    target, drafter = judge.target.requires_grad_(False), judge.drafter
    text = torch.tensor([0, *tiny.greedy(pair.source, [0], 30, eos_token_id=None)])
    states = torch.cat(target(text[None], output_hidden_states=True).hidden_states[1:], 2)
    places = torch.arange(1, 25)[:, None] + torch.arange(6)  # A block from each position.
    before = torch.arange(len(text)).expand(len(places), -1)
    inputs = {
        "noise_embeds": target.model.embed_tokens(text[places].index_fill(1, torch.arange(1, 6), 3)),
        "context_hidden_states": states.expand(len(places), -1, -1),
        "position_ids": torch.cat([before, places], 1),
        "attention_mask": torch.cat([before < places[:, :1], places > 0], 1),
    }

    def loss():
        logits = target.lm_head(drafter(**inputs).last_hidden_state[:, 1:])
        return cross_entropy(logits.transpose(1, 2), text[places[:, 1:]])

    train(drafter.parameters(), loss, 60)
    drafter.save_pretrained(tmp_path)
    ((tokens, earned),) = answers(*loaded(pair.source, str(tmp_path)), 24, {"sampling": Sampling(temperature=0)})
    assert tokens == text[1:25].tolist() and earned > 3


def test_a_hybrid_target_gives_one_text_with_its_head_and_without(files):
    backend, head = loaded(files("qwen3_5_text")[0])
    steps, step = [], head.step
    head.step = lambda batch, wait: steps.append(len(batch[0].text)) or step(batch, wait)
    (text, _), (plain, _) = answers(backend, head, 8, {"seed": 2}, {"seed": 2, "cloud_hints": False})
    assert text == plain and 2 in steps
