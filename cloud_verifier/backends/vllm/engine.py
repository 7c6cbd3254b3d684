"""The process that starts vLLM. Its arguments are the model, its revision on the hub or "", then vLLM's own flags."""

import asyncio
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from cloud_verifier.backends.vllm.facts import Facts, check_version
from cloud_verifier.backends.vllm.relay import Relay
from sqs_core.checkpoint.files import stamp
from sqs_core.errors import InputError, ModelError

_ENVIRONMENT = {
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # A forked worker would hold the verifier's pipe open.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # Only vLLM's warm-up would use it, and compiling it takes nvcc.
}
_FIXED = {
    "worker_extension_cls": "cloud_verifier.backends.vllm.worker.PassWorker",
    "async_scheduling": False,
    "enable_prefix_caching": False,  # The verifier reuses prefixes itself, to the token and within one API key.
    "disable_hybrid_kv_cache_manager": True,  # All layers then share one table of blocks.
    "skip_tokenizer_init": True,
    "language_model_only": True,
}
_REFUSED = (
    # They change the target from what /v1/info describes.
    *("model", "revision", "tokenizer", "hf_config_path"),
    # They allocate KV blocks, which the verifier must own.
    *("speculative_config", "kv_transfer_config", "kv_offloading_size"),
    # They belong to vLLM's scheduler and sampler, which stay idle.
    *("scheduler_cls", "max_num_queued_reqs", "max_num_queued_tokens"),
    *("logits_processors", "logprobs_mode", "max_logprobs"),
    *("ec_transfer_config", "enable_return_routed_experts", "watermark_config"),
    # They leave a worker with the hidden states or logits of only some rows.
    *("kv_sharing_fast_prefill", "prefill_context_parallel_size", "enable_lora"),
    # They change the number of ranks while the verifier runs.
    *("enable_elastic_ep", "enable_fault_tolerance"),
)
_PRECISIONS = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}


class VllmEngine:
    """Calls the workers of each rank through that rank's engine core."""

    def __init__(self, client: Any, facts: Facts) -> None:
        self._client = client
        self.facts = facts
        self.lockstep: bool = facts.ranks > 1 and client.vllm_config.model_config.is_moe

    @property
    def alive(self) -> bool:
        return not self._client.resources.engine_dead

    async def run(self, rank: int, message: bytes) -> bytes:
        replies = await _call_workers(self._client, rank, "run_pass", message)
        return next((reply for reply in replies if reply is not None), b"")

    def close(self) -> None:
        self._client.shutdown()


def precision(config: Any) -> str:
    model = config.model_config
    name = _PRECISIONS[str(model.dtype)]
    if model.quantization:
        name = f"{model.quantization} weights, {name}"
    if config.cache_config.cache_dtype != "auto":
        name += f", {config.cache_config.cache_dtype} cache"
    return name


def configure(model: str, revision: str, flags: list[str]) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise InputError(f"vLLM's options: {message}")

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    parser.error = refuse
    given = parser.parse_args(flags)
    for name in (*_FIXED, *_REFUSED):
        if getattr(given, name) not in (parser.get_default(name), _FIXED.get(name)):
            refuse(f"--{name.replace('_', '-')} cannot be set under sqs-cloud (see docs/scaling.md)")
    vars(given).update(_FIXED, model=model, revision=revision or None, disable_log_stats=True)
    # The context selects the batch limits that `vllm serve` would have.
    config = AsyncEngineArgs.from_cli_args(given).create_engine_config(UsageContext.OPENAI_API_SERVER)
    if config.model_config.is_diffusion:
        raise ModelError("a diffusion model does not write one token after another")
    return config


def _start(config: Any) -> Any:
    from vllm.transformers_utils.config import maybe_register_config_serialize_by_value
    from vllm.v1.engine.core_client import EngineCoreClient
    from vllm.v1.executor import Executor

    from cloud_verifier.backends.vllm.pipeline import PipelinedExecutor

    maybe_register_config_serialize_by_value()
    executor = PipelinedExecutor if config.parallel_config.pipeline_parallel_size > 1 else Executor.get_class(config)
    return EngineCoreClient.make_async_mp_client(config, executor, log_stats=False)


async def _call_workers(client: Any, rank: int, method: str, *arguments: object) -> list[Any]:
    core = client.core_engines[rank]
    replies: list[Any] = await client._call_utility_async("collective_rpc", method, None, arguments, engine=core)
    return replies


async def _facts(client: Any, release: str) -> Facts:
    config = client.vllm_config
    model = config.model_config
    ranks = len(client.core_engines)
    workers = [each for rank in range(ranks) for each in await _call_workers(client, rank, "prepare_for_passes")]
    if not all(worker["can_roll_back"] for worker in workers):
        raise ModelError("the vllm backend can roll back only causal attention: see Limits in docs/scaling.md")
    # vLLM chooses between LongRoPE's two sets of factors once, by the context.
    long_rope = "longrope" in repr(getattr(model.hf_text_config, "rope_parameters", ""))
    layer_bytes = 2 * model.get_total_num_kv_heads() * model.get_head_size() * model.dtype.itemsize
    block_tokens = workers[0]["block_tokens"]
    return Facts(
        runtime=f"vllm {release} on {config.device_config.device_type}",
        device=config.device_config.device_type,
        precision=precision(config),
        variant=repr(
            (model.hf_overrides, config.load_config.load_format == "dummy", long_rope and model.max_model_len)
        ),
        files=model.revision or stamp(Path(model.model)),
        context=model.max_model_len,
        width=model.get_vocab_size(),
        ranks=ranks,
        stages=config.parallel_config.pipeline_parallel_size,
        max_requests=config.scheduler_config.max_num_seqs,
        max_rows=config.scheduler_config.max_num_batched_tokens,
        graph_sizes=workers[0]["graph_sizes"],
        decode_graphs=workers[0]["decode_graphs"],
        blocks=min(worker["blocks"] for worker in workers) - 1,  # vLLM keeps one for padding.
        block_tokens=block_tokens,
        block_bytes=block_tokens * model.get_total_num_hidden_layers() * layer_bytes,
    )


async def _load(model: str, revision: str, *flags: str) -> VllmEngine:
    release = check_version()
    try:
        client = _start(configure(model, revision, list(flags)))
    except InputError:
        raise
    except ValueError as error:
        raise ModelError(f"vLLM cannot load {model}: {error}") from None
    return VllmEngine(client, await _facts(client, release))


async def _main() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    await Relay().serve(partial(_load, *sys.argv[1:]))


if __name__ == "__main__":
    asyncio.run(_main())
    os._exit(0)  # vLLM's destructors print tracebacks when they run during the interpreter's exit.
