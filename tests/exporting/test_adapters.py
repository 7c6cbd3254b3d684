import json
import shutil

import peft
import pytest
import torch

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.torch import TorchBackend
from parts import ggufs, tiny
from sqs_core.checkpoint import Checkpoint
from sqs_core.errors import ModelError
from sqs_core.model.converted import converted
from sqs_core.model.decoder import Decoder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXT = tiny.some_tokens(40)
TIED = {"tie_word_embeddings": True}
PATTERNS = {"rank_pattern": {"layers.1.self_attn.q_proj": 2}, "alpha_pattern": {r"[uv]p?_proj": 3}}
# The base's family and config, and the adapter's options.
CASES = {
    "patterns": ("llama", {}, {"target_modules": "all-linear", **PATTERNS}),
    "rslora, one layer": ("qwen3", {}, {"use_rslora": True, "layers_to_transform": [1], **PATTERNS}),
    "dora": ("llama", {}, {"use_dora": True, "target_modules": ["k_proj", "down_proj", "embed_tokens"]}),
    "gpt2": ("gpt2", {}, {"target_modules": ["c_attn", "c_proj", "lm_head"], "bias": "all"}),
    "gpt2, dora": ("gpt2", {}, {"target_modules": ["c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    **{start: ("llama", {}, {"init_lora_weights": start}) for start in ("gaussian", "orthogonal", "mica", "nora")},
    "biases": ("qwen2", {}, {"lora_bias": True}),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "kept tied": ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved embedding": ("llama", TIED, {"modules_to_save": ["embed_tokens", "input_layernorm"]}),
    "saved output": ("llama", TIED, {"modules_to_save": ["lm_head"]}),
    "saved and tied": ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "gemma 3": ("gemma3_text", {"head_dim": 16}, {"target_modules": ["embed_tokens", "o_proj"]}),
}


def adapt(base, folder, *, size=None, save=None, **options):
    """Save an adapter with random weights. Return its logits as it was trained, that is, unmerged."""
    torch.manual_seed(0)
    model = tiny.reference(base)
    if size:
        model.resize_token_embeddings(size, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=6, **options)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
        model.save_pretrained(folder, **(save or {}))
        return model(torch.tensor([TEXT])).logits[0].numpy()


def distance(bundle, expected):
    decoder = Decoder(bundle)
    return tiny.distances(decoder.run(decoder.open(), TEXT, len(TEXT)), expected).max()


def edit(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def trained(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return folder, adapt(pair.source, folder, save={"safe_serialization": False})


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "adapter")


@pytest.mark.parametrize("name", CASES)
def test_a_merged_adapter_matches_peft(name, tmp_path):
    family, config, options = CASES[name]
    base = tiny.checkpoint(tmp_path / "base", family, **config)
    expected = adapt(base, folder := tmp_path / "adapter", **options)
    assert tiny.distances(tiny.reference_logits(base, TEXT), expected).max() > 0.01
    assert distance(tiny.bundle(folder), expected) < 1e-4
    merged = converted(Checkpoint(str(folder)), "fp32")
    assert tiny.distances(tiny.reference_logits(merged, TEXT), expected).max() < 1e-4


@pytest.mark.parametrize("targets", [["q_proj"], ["embed_tokens"]])
def test_an_adapter_brings_its_new_tokens_and_keeps_the_bases_template(targets, tmp_path):
    base = tiny.checkpoint(tmp_path / "base", template=tiny.TEMPLATE, **TIED)
    expected = adapt(base, folder := tmp_path / "adapter", size=tiny.SIZE + 1, target_modules=targets)
    tiny.tokenizer([*tiny.SPECIALS, "<|oven|>"]).save(str(folder / "tokenizer.json"))
    bundle = tiny.bundle(folder)
    assert distance(bundle, expected) < 1e-4
    assert bundle.tokenizer().encode("<|oven|>").ids == [tiny.SIZE]
    vocabulary = bundle.manifest.vocabulary
    assert (vocabulary.chat_template, vocabulary.end_tokens) == (tiny.TEMPLATE, (tiny.END,))


@pytest.mark.parametrize("place", ["as a GGUF file beside it", "in its own folder"])
def test_where_else_the_base_may_be(pair, trained, adapter, place):
    edit(adapter, base_model_name_or_path="../base.gguf")
    if place == "in its own folder":
        shutil.copytree(pair.source, adapter, dirs_exist_ok=True)
    else:
        ggufs.write(pair.source, adapter.parent / "base.gguf")
    assert distance(tiny.bundle(adapter), trained[1]) < 1e-4


def test_the_torch_backend_serves_it_as_another_target(pair, trained, adapter):
    (adapter / "chat_template.jinja").write_text("its own")
    backend = TorchBackend(BackendOptions(str(adapter), max_batch=1))
    assert (backend.info.model, backend.info.vocabulary.chat_template) == ("adapter", "its own")
    weight = Checkpoint(str(adapter)).weights()["model.layers.0.self_attn.q_proj.weight"].read()
    assert (backend.model.model.layers[0].self_attn.q_proj.weight.detach().numpy() == weight).all()
    assert len({Checkpoint(str(each)).revision() for each in (pair.source, trained[0], adapter)}) == 3


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"base_model_name_or_path": "/gone/my/base"}, "base of .* is missing .*/gone/my/base.*: set base_model_name"),
        ({"base_model_name_or_path": None}, "names no base: set base_model_name_or_path"),
        ({"base_model_name_or_path": "../adapter"}, "is an adapter itself"),
        ({"peft_type": "IA3"}, "type IA3.*merge_and_unload"),
        ({"task_type": "SEQ_CLS"}, "adapter for SEQ_CLS"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights = pissa"),
        ({"init_lora_weights": "astra"}, "init_lora_weights = astra"),
        ({"init_lora_weights": "not yet invented"}, "init_lora_weights = not yet"),
        ({"use_what_is_new": True}, "use_what_is_new = True"),
        ({"kasa_config": {"beta": 1}}, "kasa_config"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"use_dora": True}, "not those that .* calls for"),
        ({"r": 8}, "rank 8"),
        ({"lora_alpha": "high"}, "a rank and an alpha"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
    ],
)
def test_an_adapter_that_cannot_be_merged_says_why(adapter, changes, complaint):
    edit(adapter, **changes)
    with pytest.raises(ModelError, match=complaint):
        tiny.bundle(adapter)


@pytest.mark.parametrize(
    ("config", "complaint"),
    [({"hidden_size": 128}, "does not fit its base"), ({"num_hidden_layers": 1}, "base has no tensor model.layers.1")],
)
def test_the_wrong_base_is_noticed(adapter, config, complaint):
    edit(adapter, base_model_name_or_path=str(tiny.checkpoint(adapter.parent / "other", **config)))
    with pytest.raises(ModelError, match=complaint):
        tiny.bundle(adapter)
