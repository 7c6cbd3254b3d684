"""The edge: it drafts with a small model, and streams text with the target's exact distribution."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from edge_runtime.results import CallDelta, Logprob, Piece, Result, Stats, ToolCall
from sqs_core.errors import InputError, LinkError, ModelError, SchemaError, SqsError
from sqs_core.wire.errors import ProtocolError

if TYPE_CHECKING:
    from edge_runtime.client import AsyncClient, Client
    from sqs_core.method.sparsify import Sparsifier

__all__ = [
    "AsyncClient",
    "CallDelta",
    "Client",
    "InputError",
    "LinkError",
    "Logprob",
    "ModelError",
    "Piece",
    "ProtocolError",
    "Result",
    "SchemaError",
    "Sparsifier",
    "SqsError",
    "Stats",
    "ToolCall",
]

# Imported on first use, so that `sqs-edge --help` loads neither numpy nor aiohttp.
_MODULES = {
    "AsyncClient": "edge_runtime.client",
    "Client": "edge_runtime.client",
    "Sparsifier": "sqs_core.method.sparsify",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
