import numpy as np
import pytest

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.torch import TorchBackend
from parts import ggufs, tiny
from parts.running import refused, run
from sqs_core.checkpoint import Checkpoint
from sqs_core.errors import ModelError, UnsupportedError
from sqs_core.model.converted import converted
from sqs_core.model.decoder import Decoder

TEXT = tiny.some_tokens(40)
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5  # Types of token.
TRAINED = "original_max_position_embeddings"
SHORT = [1 + index / 9 for index in range(8)]
LONG = [2.0 + index for index in range(8)]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, TRAINED: 64}
LONGROPE = {"rope_type": "longrope", "short_factor": SHORT, "long_factor": LONG, "partial_rotary_factor": 0.5}
GEMMA = {"num_hidden_layers": 6, "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
CASES = {
    "gpt2": ("gpt2", {}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
    "llama 3": ("llama", {"tie_word_embeddings": True, "rope_parameters": {**LLAMA3, "rope_theta": 5e5}}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, TRAINED: 128}}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "pad_token_id": 0}),
    "gemma 3": ("gemma3_text", {**GEMMA, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "phi-3": ("phi3", {"pad_token_id": 0, "sliding_window": 8}),
    "phi-4-mini": ("phi3", {"pad_token_id": 0, "hidden_size": 128, TRAINED: 128, "rope_parameters": LONGROPE}),
}


def logits(bundle):
    decoder = Decoder(bundle)
    return decoder.run(decoder.open(), TEXT, len(TEXT))


@pytest.fixture
def write(pair, tmp_path):
    return lambda name="model.gguf", **options: ggufs.write(pair.source, tmp_path / name, **options)


@pytest.mark.parametrize("name", CASES)
def test_the_export_and_transformers_get_the_original_back(name, tmp_path):
    family, config = CASES[name]
    source = tiny.checkpoint(tmp_path / "model", family, **config)
    extra = {}
    if name == "llama 3":
        scaled = tiny.reference(source).model.rotary_emb.inv_freq.numpy()
        extra = {"rope_freqs.weight": 5e5 ** -(np.arange(8) / 8) / scaled}
    if name == "phi-4-mini":
        extra = {"rope_factors_short.weight": SHORT, "rope_factors_long.weight": LONG}
    path = ggufs.write(source, tmp_path / "model.gguf", extra=extra)
    expected = tiny.reference_logits(source, TEXT)
    assert tiny.distances(logits(tiny.bundle(path)), expected).max() < 1e-4
    assert tiny.distances(tiny.reference_logits(converted(Checkpoint(str(path)), "fp32"), TEXT), expected).max() < 1e-4


@pytest.mark.parametrize(("kind", "bound"), [("F16", 1e-3), ("BF16", 8e-3), ("Q8_0", 1e-2), ("Q4_0", 0.13)])
def test_quantised_weights_are_within_their_step(pair, write, kind, bound):
    original = Checkpoint(str(pair.source)).weights()
    weights = Checkpoint(str(write(kind=kind))).weights()
    assert weights.keys() == original.keys()
    errors = [
        np.abs(weights[name].read() - each.read()).max() / np.abs(each.read()).max() for name, each in original.items()
    ]
    assert 0 < max(errors) < bound


def test_a_split_file_is_read_from_any_part_or_its_folder(pair, write, tmp_path):
    write(per_file=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    (tmp_path / "mmproj-model-f16.gguf").touch()
    for name in (first, second, tmp_path):
        checkpoint = Checkpoint(str(name))
        assert (checkpoint.name, checkpoint.weights().keys()) == (
            "model",
            Checkpoint(str(pair.source)).weights().keys(),
        )
    with pytest.raises(ModelError, match="one of 3 parts"):
        Checkpoint(str(first.rename(tmp_path / "renamed.gguf")))
    with pytest.raises(ModelError, match=f"{first.name} is missing: download every part"):
        Checkpoint(str(third))
    with pytest.raises(ModelError, match="holds 2 GGUF models: name one"):
        Checkpoint(str(tmp_path))


def test_the_torch_backend_serves_it_with_its_template_and_end_tokens(pair, write):
    backend = TorchBackend(BackendOptions(str(write("sha256-0f")), max_batch=1))  # Ollama's files have no suffix.
    vocabulary = backend.info.vocabulary
    original = pair.target.manifest.vocabulary
    assert (vocabulary.fingerprint, vocabulary.added_tokens) == (original.fingerprint, original.added_tokens)
    assert vocabulary.chat_template == tiny.TEMPLATE
    assert vocabulary.end_tokens == (tiny.END, tiny.tokenizer().token_to_id("<|im_end|>"))


def with_tokens(pair, write, kinds, template=tiny.TEMPLATE, **metadata):
    """The tokenizer and vocabulary of a file whose tokens after the ordinary ones are `kinds`, a type for each."""
    ordinary = ggufs.vocabulary()["tokenizer.ggml.tokens"][: tiny.END]
    fields = {"tokens": [*ordinary, *kinds], "token_type": [NORMAL] * tiny.END + list(kinds.values()), **metadata}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return Checkpoint(str(write(metadata=metadata | {"tokenizer.chat_template": template}))).tokenizer(1000)


@pytest.mark.parametrize("kind", [NORMAL, UNUSED])
@pytest.mark.parametrize(
    "markers",
    [("<|im_start|>", "<|im_end|>"), ("<start_of_turn>", "<end_of_turn>"), ("[INST]", "[/INST]"), ("<a>", "</a>")],
)
def test_a_marker_that_is_typed_as_an_ordinary_token_is_still_one_token(pair, write, markers, kind):
    kinds = dict.fromkeys(["<eot>", *markers, "<b>", "<|>"], kind)
    tokenizer, _ = with_tokens(pair, write, kinds, "{{ messages[0].content }}".join(markers))
    assert tokenizer.encode("{}DEF{}<eot>".format(*markers)).tokens == [markers[0], "DEF", markers[1], "<eot>"]
    assert tokenizer.encode("<b><|>").tokens == list("<b><|>")  # The template has no use for these.


@pytest.mark.parametrize(
    ("ends", "others", "metadata"),
    [
        ({"<|eom_id|>": CONTROL, "<|endoftext|>": CONTROL, "<|end_of_text|>": NORMAL}, {"<|python_tag|>": CONTROL}, {}),
        ({"<|fim_pad|>": USER_DEFINED, "<|file_sep|>": CONTROL}, {"</s>": NORMAL, "<|fim_prefix|>": CONTROL}, {}),
        ({"</s>": CONTROL, "<eos>": CONTROL}, {"<s>": CONTROL}, {}),
        ({"<over>": CONTROL}, {"<under>": CONTROL}, {"fim_sep_token_id": tiny.END + 1}),
        ({"<|return|>": CONTROL, "<|call|>": CONTROL}, {"<|end|>": CONTROL}, {}),
    ],
)
def test_a_text_ends_where_llama_cpp_ends_it(pair, write, ends, others, metadata):
    tokenizer, vocabulary = with_tokens(pair, write, {"<stated>": CONTROL} | ends | others, **metadata)
    assert [tokenizer.id_to_token(token) for token in vocabulary.end_tokens] == ["<stated>", *ends]
    assert tokenizer.decode(vocabulary.end_tokens) == ""


def test_rows_with_no_token_are_padding(tmp_path):
    source = tiny.checkpoint(tmp_path / "model", vocab_size=tiny.SIZE + 1)
    fields = ggufs.vocabulary()
    fields["tokenizer.ggml.tokens"].append(f"[PAD{tiny.SIZE}]")
    fields["tokenizer.ggml.token_type"].append(5)
    assert tiny.bundle(ggufs.write(source, tmp_path / "m.gguf", metadata=fields)).manifest.vocabulary.size == tiny.SIZE


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ("gpt-2", "WE|'|LL| getX|(|12345|);|\n"),
        ("smollm", "WE|'|LL| getX|(|1|2|3|4|5|);|\n"),
        ("llama-bpe", "WE|'LL| getX|(|123|45|);\n"),
        ("qwen2", "WE|'LL| getX|(|1|2|3|4|5|);\n"),
        ("gpt-4o", "WE'LL| get|X|(|123|45|);\n"),
        ("qwen35", "WE|'LL| e\u0301x|(|1|2|);\n"),
        ("deepseek-v3", "WE|'LL| getX|.size|(|123|45|);\n|a|你好"),
        ("kimi-k2", "WE'LL| get|X|你好|(|123|45|);\n"),
        ("tekken", "WE|'LL| get|X|(|1|2|3|4|5|);\n"),
    ],
)
def test_text_is_split_by_the_rules_that_the_file_names(write, rules, words):
    tokenizer, _ = Checkpoint(str(write(metadata={"tokenizer.ggml.pre": rules}))).tokenizer(tiny.SIZE)
    text = words.replace("|", "")
    assert "|".join(text[start:end] for _, (start, end) in tokenizer.pre_tokenizer.pre_tokenize_str(text)) == words


@pytest.mark.parametrize(("prefix", "start"), [(True, ["<s>", "▁a"]), (False, ["<s>", "a"])])
def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(write, prefix, start):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    fields = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "<b>", *pieces],
        "token_type": [2, 3, 3, 6, 6, 4] + [1] * len(pieces),
        "scores": [0.0] * 6 + list(pieces.values()),
        "eos_token_id": None,
        "add_space_prefix": prefix,
    }
    path = write(metadata={f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    tokenizer, vocabulary = Checkpoint(str(path)).tokenizer(tiny.SIZE)
    encoded = tokenizer.encode("abc abé<b>")
    assert encoded.tokens == [*start, "bc", "▁", "ab", "<0xC3>", "<0xA9>", "<b>"]
    assert tokenizer.decode(encoded.ids) == "abc abé<b>"
    assert (vocabulary.start_tokens, vocabulary.end_tokens) == ((1,), (2,))


def test_gemma_4_merges_whole_lines_and_always_has_a_start_token(write):
    fields = {
        "model": "gemma4",
        "tokens": ["<bos>", "<turn|>", "<|tool_call>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁b", "a▁b"],
        "token_type": [CONTROL, CONTROL, USER_DEFINED, 6, 6] + [NORMAL] * 5,
        "merges": ["▁ b", "a ▁b"],
        "bos_token_id": 0,
        "eos_token_id": None,
        "add_bos_token": False,
    }
    path = write(metadata={f"tokenizer.ggml.{key}": value for key, value in fields.items()})
    tokenizer, vocabulary = Checkpoint(str(path)).tokenizer(tiny.SIZE)
    encoded = tokenizer.encode("a bé<|tool_call> b<turn|>")
    assert encoded.tokens == ["<bos>", "a▁b", "<0xC3>", "<0xA9>", "<|tool_call>", "▁b", "<turn|>"]
    assert (tokenizer.decode(encoded.ids), vocabulary.end_tokens) == ("a bé<|tool_call> b", (1,))


def test_a_type_that_the_gguf_package_lacks_matters_only_when_it_is_read(write):
    data = (path := write()).read_bytes()
    at = data.index(b"output_norm.weight") + len(b"output_norm.weight") + 4 + 8
    path.write_bytes(data[:at] + b"\xc8" + data[at + 1 :])
    weights = Checkpoint(str(path)).weights()
    with pytest.raises(ModelError, match=r"output_norm\.weight as type 200, .* `pip install -U gguf`"):
        weights["model.norm.weight"].read()


def test_a_header_damaged_anywhere_gives_a_line_that_names_the_file(write):
    data = (path := write()).read_bytes()
    complaints = set()
    for at in [*range(4, 120), *range(120, 7000, 23)]:
        path.write_bytes(data[:at] + b"\xff" + data[at + 1 :])
        try:
            Checkpoint(str(path))
        except ModelError as error:
            complaints.add(str(error).removeprefix(f"{path} ").split()[1])
    assert complaints >= {"damaged", "truncated", "big-endian:"}


def test_a_file_cut_anywhere_is_called_truncated(write):
    data = (path := write()).read_bytes()
    for length in [4, *range(11, 7000, 531), len(data) // 2, len(data) - 40]:
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match=r"is truncated .*: download it again"):
            Checkpoint(str(path))
    refused(run("sqs-export", path, cwd=path.parent), "model.gguf is truncated", "download it again")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"architecture": "mamba"}, "architecture 'mamba', and GGUF is read only for .*: name the Hugging Face"),
        ({"metadata": {"llama.expert_count": 8}}, "mixture of experts"),
        ({"metadata": {"general.type": "adapter"}}, "llama-export-lora"),
        ({"metadata": {"llama.block_count": None}}, "has no llama.block_count"),
        ({"metadata": {"llama.attention.head_count": [4, 2]}}, "metadata of the wrong kind"),
        ({"metadata": {"llama.rope.dimension_count": 8}}, "rotates only 8"),
        ({"metadata": {"tokenizer.ggml.pre": "deepseek-llm"}}, "rules named 'deepseek-llm'"),
        ({"metadata": {"tokenizer.ggml.pre": None}}, "has no tokenizer.ggml.pre"),
        ({"metadata": {"tokenizer.ggml.model": "t5"}}, "tokenizer of type 't5'"),
        ({"extra": {"blk.0.attn_sinks.weight": [1.0]}}, "blk.0.attn_sinks.weight"),
        ({"extra": {"rope_freqs.weight": LONG}}, "rope_freqs"),
    ],
)
def test_what_cannot_be_read_is_named(write, options, complaint):
    with pytest.raises(ModelError, match=complaint) as caught:
        tiny.bundle(write(**options))
    assert not isinstance(caught.value, UnsupportedError)  # That would advise torch or optimum, which cannot help.
