"""Loads the draft that `--draft` names, on the device that suits it."""

import logging

from tokenizers import Tokenizer

from cloud_verifier.backends import Backend, BackendOptions
from cloud_verifier.drafts import ServerDraft
from cloud_verifier.drafts.model import BundleDraft
from sqs_core.drafting import candidates
from sqs_core.errors import SqsError
from sqs_core.model.store import obtain

_log = logging.getLogger(__name__)


def load_draft(name: str | None, options: BackendOptions, target: Backend) -> ServerDraft | None:
    """`name` is a model, "auto" or "none"."""
    if name in (None, "none"):
        return None
    if name != "auto":
        return _load(name, options, target)
    tokenizer = Tokenizer.from_str(target.tokenizer_json)
    try:
        suited = candidates.smaller(candidates.for_target(tokenizer, target.info.vocabulary), target.info.model)
        return _load(suited[0].model, options, target)
    except (candidates.NoGainError, SqsError) as error:
        _log.warning("serving with no draft", extra={"fields": {"cause": str(error)}})
        return None


def _load(name: str, options: BackendOptions, target: Backend) -> ServerDraft:
    return BundleDraft(obtain(name, provider="cpu"), target, threads=options.threads)
