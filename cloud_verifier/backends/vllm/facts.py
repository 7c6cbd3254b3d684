"""Which vLLM is installed, and what its engine reports once it has loaded."""

from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from packaging.specifiers import SpecifierSet

from sqs_core.errors import ModelError

SERIES = "0.32"  # runners.py uses parts of vLLM that any release may change.


def check_version() -> str:
    advice = f"run `pip install 'vllm=={SERIES}.*'` in the environment of sqs-cloud"
    try:
        found = version("vllm")
    except PackageNotFoundError:
        raise ModelError(f"the vllm backend needs vLLM: {advice}") from None
    if not SpecifierSet(f"=={SERIES}.*").contains(found, prereleases=True):
        raise ModelError(f"this release of sqs-sd works with vLLM {SERIES}, not {found}: {advice}")
    return found


@dataclass(frozen=True)
class Facts:
    runtime: str
    device: str
    precision: str
    variant: str  # Whatever else in vLLM's options changes the distribution.
    files: str  # Changes when the checkpoint does.
    context: int
    width: int  # Of the output layer.
    ranks: int
    stages: int
    max_requests: int  # In one pass.
    max_rows: int
    graph_sizes: list[int]  # Rising. A pass is padded to the next, and replayed as a CUDA graph.
    blocks: int  # On each rank.
    block_tokens: int
    block_bytes: int

    @property
    def invariants(self) -> tuple[object, ...]:
        """What the verifier relies on, which must be the same after a restart."""
        limits = self.context, self.ranks, self.stages, self.max_requests, self.max_rows
        return self.files, self.precision, self.variant, self.width, limits
