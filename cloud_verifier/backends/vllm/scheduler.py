"""Runs inside vLLM, in place of its scheduler, so that a pass computes and returns its own rows and no others.

To vLLM each pass is a new request for one token. Its prefix cache matches only whole blocks, so it would compute the
last partial block again, and it reports prompt rows for the whole text. Here a request that ends leaves its blocks
behind, and the next pass of the same cache takes them over, rolled back to any token.
"""

from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, MLAAttentionSpec
from vllm.v1.outputs import LogprobsTensors


class RollbackScheduler(Scheduler):  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._manager, *others = self.kv_cache_manager.coordinator.single_type_managers
        kind = self._manager.kv_cache_spec
        if others or type(kind) not in (FullAttentionSpec, MLAAttentionSpec) or kind.non_causal:
            raise ValueError("sqs-cloud can roll back only full causal attention: see Limits in its docs/scaling.md")
        self._pool = self.kv_cache_manager.block_pool
        self._held: dict[int, tuple[list[int], list[Any]]] = {}  # Tokens and blocks by cache, longest unused first.
        self._arrived: list[Any] = []

    def add_request(self, request: Any) -> None:
        """The requests of a pass arrive one by one. They wait for each other, to share one step of the model."""
        for cache in _order(request)["released"]:
            self._pool.free_blocks(self._held.pop(cache, ([], []))[1])
        self._arrived.append(request)
        if len(self._arrived) < _order(request)["together"]:
            return
        requests, self._arrived = self._arrived, []
        needed = sum(self._blocks_for(each.num_tokens) - self._take_over(each) for each in requests)
        while self._held and self._pool.get_num_free_blocks() < needed:
            self._pool.free_blocks(self._held.pop(next(iter(self._held)))[1])
        for each in requests:
            super().add_request(each)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        reported = model_runner_output.prompt_logprobs_dict
        for name, tensors in reported.items():
            # One runner reports the rows that it computed. The other puts uninitialised ones before them.
            if tensors is not None and name in self.requests:
                rows = _order(self.requests[name])["scored"] - 1
                reported[name] = LogprobsTensors(*(tensor[-rows:].clone() for tensor in tensors[:3]))
        return super().update_from_output(scheduler_output, model_runner_output)

    def _free_blocks(self, request: Any) -> None:
        tokens = request.prompt_token_ids[: request.num_computed_tokens]
        self._held[_order(request)["cache"]] = tokens, self.kv_cache_manager.pop_blocks_for_free(request)
        super()._free_blocks(request)

    def _take_over(self, request: Any) -> int:
        """Give `request` the blocks of its cache up to its start, and say how many. A lost cache is recomputed."""
        tokens, blocks = self._held.pop(_order(request)["cache"], ([], []))
        start = _order(request)["start"]
        if tokens[:start] != request.prompt_token_ids[:start]:
            start = 0
        kept = self._blocks_for(start)
        self._pool.free_blocks(blocks[kept:])
        if start:
            self._manager.req_to_blocks[request.request_id] = blocks[:kept]
            self._manager.num_cached_block[request.request_id] = 0  # This marks a request that has its blocks.
            request.num_computed_tokens = start
            request.prefill_stats.set(request.num_prompt_tokens, start, 0)
        return kept

    def _blocks_for(self, tokens: int) -> int:
        return int(-(-tokens // self._manager.block_size))


def _order(request: Any) -> dict[str, Any]:
    order: dict[str, Any] = request.sampling_params.extra_args
    return order
