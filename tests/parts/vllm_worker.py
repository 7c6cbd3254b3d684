"""Workers for vLLM's --worker-cls. Only vLLM imports this."""

import os
import time
from pathlib import Path

import torch
from vllm.distributed import get_pp_group
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.worker.cpu_worker import CPUWorker


class GatedWorker(CPUWorker):
    """After its layers have run, it adds its rank and stage to `ran`, and the last stage waits while `hold` exists."""

    def compile_or_warm_up_model(self):
        times, execute = super().compile_or_warm_up_model(), self.model_runner.execute_model
        gate, stage = Path(os.environ["SQS_TEST_GATE"]), get_pp_group()

        def gated(*arguments, **options):
            output = execute(*arguments, **options)
            with (gate / "ran").open("a") as log:
                print(f"{self.parallel_config.data_parallel_index}.{stage.rank_in_group}", file=log)
            while stage.is_last_rank and (gate / "hold").exists():
                time.sleep(0.01)
            return output

        self.model_runner.execute_model = gated
        return times


class ExpertWorker(CPUWorker):
    """It has the two collectives that ranks need to share experts, which vLLM's build for the CPU lacks."""

    def init_device(self):
        CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _all_gatherv, _reduce_scatterv
        super().init_device()


class MropeWorker(CPUWorker):
    """Its Qwen2 takes positions on three axes, as Qwen2-VL does, which cannot load without torchvision."""

    def init_device(self):
        from vllm.model_executor.models.qwen2 import Qwen2ForCausalLM

        Qwen2ForCausalLM.supports_mrope = True
        Qwen2ForCausalLM.get_mrope_input_positions = lambda _, text, __: (torch.arange(len(text)).expand(3, -1), 0)
        assert self.model_config.uses_mrope
        super().init_device()


def _all_gatherv(self, tensors, dim=0, sizes=None):
    everyones = [None] * self.world_size
    torch.distributed.all_gather_object(everyones, [each.clone() for each in tensors], self.cpu_group)
    return [torch.cat(shares, dim) for shares in zip(*everyones, strict=True)]


def _reduce_scatterv(self, tensor, dim=-1, sizes=None):
    total = tensor.clone()
    torch.distributed.all_reduce(total, group=self.cpu_group)
    return total.split(sizes or total.shape[dim] // self.world_size, dim)[self.rank_in_group]
