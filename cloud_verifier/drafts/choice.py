"""Loads the draft that `--draft` names, on the device that suits it. torch is imported only for a draft on it."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from cloud_verifier.backends import Backend, BackendOptions
from cloud_verifier.backends.choice import BACKENDS, load
from cloud_verifier.drafts import ServerDraft
from cloud_verifier.drafts.model import BundleDraft
from sqs_core.checkpoint.config import text_option
from sqs_core.checkpoint.files import read_json
from sqs_core.checkpoint.source import find, names_gguf
from sqs_core.drafting import candidates
from sqs_core.errors import InputError, ModelError, SqsError
from sqs_core.model.bundle import is_bundle
from sqs_core.model.store import obtain

_log = logging.getLogger(__name__)

_HEAD_COUNTS = "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"  # Each family has its own name.
_NEEDS_TORCH = "a head reads the target's hidden states, which only --backend torch keeps"


def load_target(draft: str | None, options: BackendOptions) -> Backend:
    """With a head as its draft, `auto` is torch on a CPU too. Any other backend is refused before it loads."""
    if draft and draft not in ("none", "auto") and _is_dflash(draft):
        if options.backend not in ("auto", "torch") or _is_bundle(options.model):
            raise InputError(f"{draft} is a DFlash drafter: {_NEEDS_TORCH}")
        options = replace(options, backend="torch")
    return load(options)


def load_draft(name: str | None, options: BackendOptions, target: Backend, cap: int = 0) -> ServerDraft | None:
    """`name` is a model, a head, "auto" or "none". `cap` is the bytes of --cache-mb, if that was given."""
    if name == "none":
        return None
    if name is not None and name != "auto":
        return _dflash(name, target) if _is_dflash(name) else _small_model(name, options, target)
    if (head := _own_head(options, target, cap)) or name is None:
        return head
    return _first_that_loads(options, target)


def _first_that_loads(options: BackendOptions, target: Backend) -> ServerDraft | None:
    """A family's own draft may be gated."""
    suited = candidates.for_target(Tokenizer.from_str(target.tokenizer_json), target.info.vocabulary)
    try:
        suited = candidates.smaller(suited, target.info.model)
    except candidates.NoGainError as error:
        _log.warning("serving with no draft", extra={"fields": {"cause": str(error)}})
        return None
    for candidate in suited:
        try:
            return _small_model(candidate.model, options, target)
        except SqsError as error:
            event = "serving with no draft" if candidate == suited[-1] else "trying another draft"
            _log.warning(event, extra={"fields": {"cause": str(error)}})
    return None


def _own_head(options: BackendOptions, target: Backend, cap: int) -> ServerDraft | None:
    """Nobody asked for it by name, so nothing that is wrong with it may stop the verifier."""
    cause = _NEEDS_TORCH
    if _is_torch(target):
        from cloud_verifier.backends.torch import TorchBackend
        from cloud_verifier.drafts.torch.mtp import MtpHead

        if not (isinstance(target, TorchBackend) and _has_head(target.checkpoint.config)):
            return None
        try:
            return MtpHead(target, cap)
        except Exception as error:
            cause = str(error) or type(error).__name__
    elif not (options.backend == "vllm" and _has_head(_config(options.model))):
        return None
    _log.warning("the checkpoint's own head is not used", extra={"fields": {"cause": cause}})
    return None


def _dflash(name: str, target: Backend) -> ServerDraft:
    if _is_torch(target):
        from cloud_verifier.backends.torch import TorchBackend
        from cloud_verifier.drafts.torch.dflash import DFlashHead

        if isinstance(target, TorchBackend):
            try:
                return DFlashHead(name, target)
            except Exception as error:  # transformers has errors of its own for each fault of a config or a file.
                cause = str(error) or type(error).__name__
                raise ModelError(f"{name} cannot draft for {target.info.model}: {cause}") from error
    raise InputError(f"{name} is a DFlash drafter: {_NEEDS_TORCH}")


def _small_model(name: str, options: BackendOptions, target: Backend) -> ServerDraft:
    if target.info.runtime.startswith("llama") and names_gguf(name):
        from cloud_verifier.drafts.llama import LlamaDraft

        if " on cpu" in target.info.runtime:  # There a bundle's steps are much quicker, if the file can become one.
            with suppress(ModelError):
                return BundleDraft(obtain(name, provider="cpu"), target, threads=options.threads)
        return LlamaDraft(name, target, options)
    if (gpu := _gpu(target)) and not _is_bundle(name) and all(map(find_spec, BACKENDS["torch"][0])):
        from cloud_verifier.backends.torch.loading import choose_device
        from cloud_verifier.drafts.torch.model import TorchDraft

        try:
            return TorchDraft(name, target, choose_device(gpu), options)
        except Exception as error:  # What is wrong with the model itself is raised again below.
            _log.warning("the draft runs on the CPU", extra={"fields": {"cause": str(error) or type(error).__name__}})
    return BundleDraft(obtain(name, provider="cpu"), target, threads=options.threads)


def _gpu(target: Backend) -> str | None:
    """The first of the target's, if it runs on any."""
    found = re.search(r" on cuda(?::(\d+))?$", target.info.runtime)
    return f"cuda:{found[1] or 0}" if found else None


def _is_torch(target: Backend) -> bool:
    return target.info.runtime.startswith("torch ")


def _is_bundle(name: str) -> bool:
    return is_bundle(Path(name).expanduser())


def _is_dflash(name: str) -> bool:
    """Any other kind of head is refused."""
    config = _config(name)
    architectures = str(config.get("architectures")).lower()
    if "dflash" in architectures or config.get("dflash_config"):
        return True
    if "eagle" in architectures or "draft_vocab_size" in config:
        raise ModelError(f"{name} is an EAGLE head, and only a checkpoint's own head or a DFlash drafter can run")
    return "target_layer_ids" in config


def _has_head(config: dict[str, Any]) -> bool:
    return any(text_option(config, name) for name in _HEAD_COUNTS)


def _config(name: str) -> dict[str, Any]:
    """Empty if there is none. Whatever loads the model says why, or has a copy of its own."""
    try:
        source = find(name)
        return read_json(source.path / "config.json") if source.has_config else {}
    except SqsError:
        return {}
