"""The process that holds vLLM. Its arguments are the model, its revision on the hub or "", then vLLM's own flags.

It first writes one line of JSON: facts about the model, or {"error"}. It then answers each line of orders with a line
of replies, and stops when its input ends.

An order is {"cache", "rank", "tokens", "start", "scored", "width", "released"}: a `Work`, and the caches that its rank
may free. Its reply is {"reused", "rows"}: how many tokens the cache supplied, and for each scored row the ids and the
values of its `width` largest logits.
"""

import asyncio
import json
import os
import sys
import threading
import time
from collections import Counter
from importlib.metadata import PackageNotFoundError, version
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

from export.checkpoint import stamp
from sqs_core.errors import InputError, ModelError, SqsError

SERIES = "0.32"  # scheduler.py uses parts of vLLM that any release may change.

_FIXED = {
    "scheduler_cls": "cloud_verifier.backends.vllm.scheduler.RollbackScheduler",
    "async_scheduling": False,
    "enable_prefix_caching": False,  # The verifier reuses prefixes itself, to the token and within one API key.
    "disable_hybrid_kv_cache_manager": True,  # It frees what has left a sliding window, which a rollback needs.
    "logprobs_mode": "raw_logits",
    "max_logprobs": -1,
    "skip_tokenizer_init": True,
    "language_model_only": True,
}
_REFUSED = (
    *("model", "revision", "tokenizer", "hf_config_path", "logits_processors"),  # The target would not be as announced.
    *("speculative_config", "kv_transfer_config", "kv_offloading_size"),  # They have their own claims on KV blocks.
    *("max_num_queued_reqs", "max_num_queued_tokens"),  # A pass is all or nothing.
)
_STOP_S = 10
_PRECISIONS = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16"}
_request_ids = map(str, count())


def check_version() -> str:
    mend = f"run `pip install 'vllm=={SERIES}.*'` in the environment of sqs-cloud"
    try:
        found = version("vllm")
    except PackageNotFoundError:
        raise ModelError(f"the vllm backend needs vLLM: {mend}") from None
    if not found.startswith(f"{SERIES}."):
        raise ModelError(f"this release of sqs-sd works with vLLM {SERIES}, not {found}: {mend}")
    return found


def _load(model: str, revision: str, flags: list[str]) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.v1.engine.async_llm import AsyncLLM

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
    return AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(given), usage_context=UsageContext.OPENAI_API_SERVER)


def _facts(config: Any, release: str) -> dict[str, Any]:
    model, cache, ranks = config.model_config, config.cache_config, config.parallel_config.data_parallel_size
    if model.is_diffusion:
        raise ModelError("a diffusion model does not write one token after another")
    precision = _PRECISIONS[str(model.dtype)]
    if model.quantization:
        precision = f"{model.quantization} weights, {precision}"
    if cache.cache_dtype != "auto":
        precision += f", {cache.cache_dtype} cache"
    # vLLM chooses between LongRoPE's two sets of factors once, by the context.
    long_rope = "longrope" in repr(getattr(model.hf_text_config, "rope_parameters", ""))
    layer_bytes = 2 * model.get_total_num_kv_heads() * model.get_head_size() * model.dtype.itemsize
    return {
        "runtime": f"vllm {release} on {config.device_config.device_type}",
        "device": config.device_config.device_type,
        "precision": precision,
        "variant": repr(
            (model.hf_overrides, config.load_config.load_format == "dummy", long_rope and model.max_model_len)
        ),
        "files": model.revision or stamp(Path(model.model)),
        "context": model.max_model_len,
        "width": model.get_vocab_size(),
        "ranks": ranks,
        "requests": config.scheduler_config.max_num_seqs,
        "blocks": cache.num_gpu_blocks // ranks - 1,  # vLLM keeps one for itself.
        "block_tokens": cache.block_size,
        "block_bytes": cache.block_size * model.get_total_num_hidden_layers() * layer_bytes,
    }


async def _score(engine: Any, order: dict[str, Any], together: int) -> dict[str, Any]:
    """The last row is the one that vLLM would sample from. Those before it are, to vLLM, rows of the prompt."""
    from vllm import SamplingParams

    tokens, scored, width = order["tokens"], order["scored"], order["width"]
    params = SamplingParams(
        max_tokens=1,
        temperature=0,
        detokenize=False,
        flat_logprobs=True,
        logprobs=width if scored else None,
        prompt_logprobs=width if scored > 1 else None,
        extra_args={name: order[name] for name in ("cache", "start", "scored", "released")} | {"together": together},
    )
    outputs = engine.generate(
        {"prompt_token_ids": tokens}, params, next(_request_ids), data_parallel_rank=order["rank"]
    )
    output = [each async for each in outputs][-1]
    earlier = _positions(output.prompt_logprobs)[1:] if scored > 1 else []
    # Each position starts with the token that followed it, which shows that these are the right rows.
    if [ids[0] for ids, _ in earlier] != tokens[len(tokens) - scored + 1 :]:
        raise RuntimeError("vLLM returned other rows than were asked for")
    rows = earlier + (_positions(output.outputs[0].logprobs) if scored else [])
    return {"reused": output.num_cached_tokens, "rows": [(ids[1:], logits[1:]) for ids, logits in rows]}


def _positions(flat: Any) -> list[tuple[list[int], list[float]]]:
    spans = zip(flat.start_indices, flat.end_indices, strict=True)
    return [(flat.token_ids[start:end], flat.logprobs[start:end]) for start, end in spans]


async def _serve(engine: Any, lines: asyncio.Queue[bytes], channel: Any) -> None:
    while not engine.errored:
        try:
            line = await asyncio.wait_for(lines.get(), 1)
        except asyncio.TimeoutError:  # An engine that dies while idle is noticed too.
            continue
        if not line:
            return
        orders = json.loads(line)
        by_rank = Counter(order["rank"] for order in orders)
        replies = await asyncio.gather(*(_score(engine, order, by_rank[order["rank"]]) for order in orders))
        print(json.dumps(replies), file=channel, flush=True)


async def _main(model: str, revision: str, *flags: str) -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output.
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # A forked worker would hold the channel open.
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    loop, lines, loaded = asyncio.get_running_loop(), asyncio.Queue[bytes](), threading.Event()

    def listen() -> None:
        with os.fdopen(os.dup(0), "rb") as orders:
            for line in orders:
                loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, b"")
        time.sleep(_STOP_S * loaded.is_set())
        if sys.platform != "win32":
            os.killpg(0, 9)  # The verifier has gone, and neither a load nor a pass that hangs can be interrupted.

    threading.Thread(target=listen, daemon=True).start()
    try:
        release = check_version()
        engine = _load(model, revision, list(flags))
        facts = _facts(engine.vllm_config, release)
    except (SqsError, ValueError) as error:
        cause = str(error) if isinstance(error, SqsError) else f"vLLM cannot load {model}: {error}"
        print(json.dumps({"error": cause}), file=channel, flush=True)
        return
    try:
        loaded.set()
        print(json.dumps(facts), file=channel, flush=True)
        await _serve(engine, lines, channel)
    finally:
        engine.shutdown()


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
    os._exit(0)  # vLLM's destructors print tracebacks when they run during the interpreter's exit.
