"""Methods that vLLM adds to the class of its workers. Every worker of a rank is given every pass."""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.core.kv_cache_utils import generate_scheduler_kv_cache_config, resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec, SlidingWindowSpec

from cloud_verifier.backends.vllm.messages import PassDecoder
from cloud_verifier.backends.vllm.relay import IDLE
from cloud_verifier.backends.vllm.runners import RunnerV1, RunnerV2
from cloud_verifier.backends.vllm.sampling import PassSampler, groups

# In these, a token's entry depends only on the tokens up to it, and stays where it was written.
_REVERSIBLE = FullAttentionSpec, MLAAttentionSpec, SlidingWindowSpec


class PassWorker:
    def prepare_for_passes(self: Any) -> dict[str, Any]:
        """Call it once, after vLLM's own warm-up. It describes the KV cache."""
        self.pass_decoder = PassDecoder()
        self.pass_runner = (RunnerV2 if self.use_v2_model_runner else RunnerV1)(self)
        self.pass_sampler = PassSampler(self.device)
        cache = self.model_runner.kv_cache_config
        specs = [group.kv_cache_spec for group in cache.kv_cache_groups]
        layers = [each for spec in specs for each in getattr(spec, "kv_cache_specs", {"": spec}).values()]
        causal = all(type(each) in _REVERSIBLE and not getattr(each, "non_causal", False) for each in layers)
        compilation = self.vllm_config.compilation_config
        has_graphs = compilation.cudagraph_mode != CUDAGraphMode.NONE and self.device.type != "cpu"
        block_sizes = resolve_kv_cache_block_sizes(generate_scheduler_kv_cache_config([cache]), self.vllm_config)
        return {
            "can_roll_back": len(specs) == 1 and causal,
            "blocks": cache.num_blocks,
            "block_tokens": block_sizes[0],
            "graph_sizes": sorted(compilation.cudagraph_capture_sizes or []) if has_graphs else [],
            "decode_graphs": has_graphs and compilation.cudagraph_mode.separate_routine(),
        }

    @torch.inference_mode()
    def run_pass(self: Any, message: bytes) -> bytes | None:
        """Only the first worker of the last stage has a reply."""
        if message == IDLE:
            self.execute_dummy_batch()
            return None
        work = self.pass_decoder.decode(message)
        logits = self.pass_runner.forward(work)
        reply = None
        if get_pp_group().is_last_rank and get_tp_group().is_first_rank:
            reply = self.pass_sampler.reply(work, logits)
            # A reply tells the verifier that vLLM's staging buffers may be reused. Prefill alone reads nothing back.
            if self.device.type != "cpu" and not any(rows.parents for rows in work.batch):
                torch.accelerator.synchronize()
        elif get_pp_group().is_last_rank:
            for _, span in groups(work.batch):
                logits(span)  # Each worker has a share of the vocabulary.
        self.pass_runner.balance_experts()
        return reply
