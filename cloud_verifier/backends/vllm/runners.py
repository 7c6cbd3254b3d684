"""Runs a pass on vLLM's model runner: V2, which GPUs use, or V1, which a CPU does.

To the runner a cache is one request that never leaves its prompt. Before each pass the end of that prompt is
rewritten in place, and the count of computed tokens is set back. The step itself is vLLM's own `execute_model`, with
its attention, compiled model and CUDA graphs. Its `sample_tokens` is never called.

A runner is given a text whole only when its cache is new, or when more than `--max-num-seqs` others have run since its
last pass. V1 also copies a text's ids whenever its request has sat out a pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from cloud_verifier.backends import Rows
from cloud_verifier.backends.vllm.messages import Pass
from cloud_verifier.backends.vllm.sampling import MAX_SAMPLED_ROWS


class WorkerRunner(ABC):
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._runner = worker.model_runner
        self._params = SamplingParams(temperature=0, max_tokens=1)
        self._slots: int = worker.vllm_config.scheduler_config.max_num_seqs
        self._known: dict[str, None] = {}  # The requests that the runner has, longest unused first.

    def forward(self, work: Pass) -> Callable[[slice], Tensor]:
        """Run this worker's layers. On the last stage, what it returns gives the logits of any of the scored rows."""
        step = SchedulerOutput.make_empty()
        step.finished_req_ids = self._admit(work, step)
        step.num_scheduled_tokens = {rows.cache.name: len(rows.tokens) for rows in work.batch}
        step.total_num_scheduled_tokens = sum(step.num_scheduled_tokens.values())
        if self._runner.kv_cache_config.needs_kv_cache_zeroing:
            step.new_block_ids_to_zero = [block for rows in work.batch for block in rows.cache.new_blocks]
        logits = self._execute(step, work.batch)
        self._runner.execute_model_state = None
        return logits

    @abstractmethod
    def balance_experts(self) -> None:
        """With --enable-eplb, every worker must count every step."""

    @abstractmethod
    def _prompt(self, rows: Rows) -> Any:
        """The tokens of a request that is new to the runner."""

    @abstractmethod
    def _rewrite(self, rows: Rows) -> None:
        """Make the prompt of a request that the runner has end with these rows."""

    @abstractmethod
    def _execute(self, step: Any, batch: Sequence[Rows]) -> Callable[[slice], Tensor]: ...

    def _admit(self, work: Pass, step: Any) -> set[str]:
        """Add the batch to `step`, and return the requests to drop. One that only loses its slot keeps its blocks."""
        dropped = {cache.name for cache in work.released if cache.name in self._known}
        for name in dropped:
            del self._known[name]
        continued = step.scheduled_cached_reqs
        for rows in work.batch:
            cache = rows.cache
            if cache.name in self._known:
                del self._known[cache.name]
                self._rewrite(rows)
                continued.req_ids.append(cache.name)
                continued.new_block_ids.append((cache.new_blocks,) if cache.new_blocks else None)
                continued.num_computed_tokens.append(rows.start)
                continued.num_output_tokens.append(0)
            else:
                step.scheduled_new_reqs.append(self._new_request(rows))
            self._known[cache.name] = None
        while len(self._known) > self._slots:
            dropped.add(oldest := next(iter(self._known)))
            del self._known[oldest]
        return dropped

    def _new_request(self, rows: Rows) -> Any:
        prompt = self._prompt(rows)
        return NewRequestData(
            req_id=rows.cache.name,
            prompt_token_ids=prompt,
            prefill_token_ids=prompt,
            mm_features=[],
            sampling_params=self._params,
            pooling_params=None,
            block_ids=(list(rows.cache.blocks),),
            num_computed_tokens=rows.start,
            lora_request=None,
        )

    def _scored_rows(self, batch: Sequence[Rows], names: Sequence[str], starts: NDArray[np.int32]) -> Tensor:
        """Where the batch's scored rows lie in the runner's step, which has the requests in an order of its own."""
        ends = dict(zip(names, starts[1 : len(names) + 1].tolist(), strict=True))
        places = [ends[rows.cache.name] + back for rows in batch for back in range(-rows.scored, 0)]
        device = self._worker.device
        return torch.tensor(places, dtype=torch.int64, pin_memory=device.type == "cuda").to(device, non_blocking=True)


class RunnerV2(WorkerRunner):
    """It keeps each request in a slot on the device, which is changed by staged writes."""

    def balance_experts(self) -> None:
        self._runner.eplb.step(is_dummy=False, is_profile=False)

    def _prompt(self, rows: Rows) -> list[int]:
        return list(rows.text)

    def _rewrite(self, rows: Rows) -> None:
        states = self._runner.req_states
        slot = states.req_id_to_index[rows.cache.name]
        states.all_token_ids.stage_write(slot, rows.start, rows.tokens)
        states.num_computed_tokens.stage_write_elem(slot, rows.start)
        states.total_len.stage_write_elem(slot, rows.end)
        states.prompt_len.np[slot] = rows.end
        states.prefill_len.np[slot] = rows.end
        states.max_seq_len[slot] = rows.end + 1
        # In text, every axis of M-RoPE counts tokens.
        if rope := getattr(self._runner.model_state, "rope_state", None):
            for axis in range(rope.num_dims):
                rope.prefill_positions.stage_write(rope.num_dims * slot + axis, rows.start, range(rows.start, rows.end))

    def _execute(self, step: Any, batch: Sequence[Rows]) -> Callable[[slice], Tensor]:
        runner = self._runner
        # The runner applies them when it adds a request. Twice in a step would reuse a buffer that is still being read.
        if not step.scheduled_new_reqs:
            runner.req_states.apply_staged_writes()
            runner.model_state.apply_staged_writes()
        self._worker.execute_model(step)
        state = runner.execute_model_state
        inputs = state.input_batch
        places = self._scored_rows(batch, inputs.req_ids, inputs.query_start_loc_np)
        return lambda span: runner.model.compute_logits(state.hidden_states[places[span]])


class RunnerV1(WorkerRunner):
    """It keeps the requests of its last step in rows of a host array, and copies in any other that it is given."""

    def __init__(self, worker: Any) -> None:
        super().__init__(worker)
        self._context: int = worker.vllm_config.model_config.max_model_len
        self._prompts: dict[str, NDArray[np.int32]] = {}  # A list would take a hundred times as long to copy.
        self._batch: Sequence[Rows] = ()
        self._places = torch.empty(0)
        self._prepare_own_inputs = self._runner._prepare_inputs
        self._runner._prepare_inputs = self._prepare_inputs

    def balance_experts(self) -> None:
        self._runner.eplb_step()

    def _prompt(self, rows: Rows) -> NDArray[np.int32]:
        prompt = self._prompts[rows.cache.name] = np.empty(self._context, np.int32)
        prompt[: rows.end] = rows.text
        return prompt[: rows.end]

    def _rewrite(self, rows: Rows) -> None:
        name = rows.cache.name
        prompt = self._prompts[name]
        prompt[rows.start : rows.end] = rows.tokens
        request = self._runner.requests[name]
        request.prompt_token_ids = prompt[: rows.end]
        request.num_prompt_tokens = rows.end
        if (positions := request.mrope_positions) is not None and positions.shape[1] < rows.end:
            request.mrope_positions = torch.arange(self._context).expand(len(positions), -1)
        inputs = self._runner.input_batch
        if (slot := inputs.req_id_to_index.get(name)) is not None:
            inputs.token_ids_cpu[slot, rows.start : rows.end] = prompt[rows.start : rows.end]
            inputs.is_token_ids[slot, rows.start : rows.end] = True
            inputs.num_prompt_tokens[slot] = rows.end
            inputs.num_tokens_no_spec[slot] = rows.end

    def _execute(self, step: Any, batch: Sequence[Rows]) -> Callable[[slice], Tensor]:
        runner = self._runner
        for name in step.finished_req_ids:
            del self._prompts[name]
        self._batch = batch
        self._worker.execute_model(step)
        state = runner.execute_model_state

        def logits(span: slice) -> Any:
            if span.stop <= MAX_SAMPLED_ROWS:
                return state.logits[span]
            return runner.model.compute_logits(state.hidden_states[self._places[span]])

        return logits

    def _prepare_inputs(self, *arguments: Any) -> tuple[Any, ...]:
        """The runner always computes the logits of some rows. Make those the first that are needed."""
        last_rows, *rest = self._prepare_own_inputs(*arguments)
        self._places = self._scored_rows(self._batch, self._runner.input_batch.req_ids, self._runner.query_start_loc.np)
        return self._places[:MAX_SAMPLED_ROWS] if len(self._places) else last_rows[:1], *rest
