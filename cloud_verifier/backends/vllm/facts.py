"""Which vLLM is installed, and what its engine reports once it has loaded."""

from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version

from sqs_core.errors import ModelError

SERIES = "0.32"  # runners.py uses parts of vLLM that any release may change.


def check_version() -> str:
    advice = f"run `pip install 'vllm=={SERIES}.*'` in the environment of sqs-cloud"
    try:
        found = version("vllm")
    except PackageNotFoundError:
        raise ModelError(f"the vllm backend needs vLLM: {advice}") from None
    if not found.startswith(f"{SERIES}."):
        raise ModelError(f"this release of sqs-sd works with vLLM {SERIES}, not {found}: {advice}")
    return found


@dataclass(frozen=True)
class Facts:
    """Those that are compared are what the verifier relies on, and must be the same after a restart."""

    runtime: str = field(compare=False)
    device: str = field(compare=False)
    precision: str
    variant: str  # Whatever else in vLLM's options changes the distribution.
    files: str  # Changes when the checkpoint does.
    context: int
    width: int  # Of the output layer.
    ranks: int
    stages: int
    max_requests: int  # In one pass.
    max_rows: int
    graph_sizes: list[int] = field(compare=False)  # Rising. A pass is padded to the next, and replayed as a CUDA graph.
    decode_graphs: bool = field(compare=False)  # By default only a pass with no hint or prefill is one whole graph.
    blocks: int = field(compare=False)  # On each rank.
    block_tokens: int = field(compare=False)
    block_bytes: int = field(compare=False)
