"""From a scheme's name to its sparsifier."""

import importlib
import sys
from pathlib import Path

import numpy as np

from edge_runtime.options import Options
from sqs_core.errors import InputError
from sqs_core.sampling import Floats, Ids
from sqs_core.sparsify import Conformal, Sparsifier, TopK


def sparsifier(options: Options) -> Sparsifier:
    if options.sparsifier is not None:
        return options.sparsifier
    if options.scheme in ("qs", "k-sqs"):
        return TopK(options.keep if options.scheme == "k-sqs" else None)
    return _load(options.scheme) if ":" in options.scheme else Conformal(options.alpha, options.eta, options.beta)


def select(chooser: Sparsifier, q: Floats) -> Ids:
    """Call a sparsifier, and check the answer of one that is not ours."""
    if isinstance(chooser, TopK | Conformal):
        return chooser.select(q)
    name = type(chooser).__name__
    q.flags.writeable = False
    ids = np.unique(chooser.select(q))
    if len(ids) == 0 or ids.dtype.kind not in "iu" or ids[0] < 0 or ids[-1] >= len(q):
        raise InputError(f"{name}.select must return one or more token ids from 0 to {len(q) - 1}")
    if not q[ids].any():
        raise InputError(f"{name}.select kept only tokens whose probability is zero")
    return ids.astype(np.intp)


def _load(scheme: str) -> Sparsifier:
    module, _, name = scheme.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        made = getattr(importlib.import_module(module), name)()
    except Exception as error:  # Whatever the user's module raises.
        raise InputError(f"cannot load the sparsifier {scheme}: {type(error).__name__}: {error}") from error
    if not isinstance(made, Sparsifier):
        raise InputError(f"{scheme} is not a sparsifier: it needs the methods select, commit and rollback")
    return made
