"""A worker for vLLM's --worker-cls, which reports its steps and can be held up in one. Only vLLM imports it."""

import os
import time
from pathlib import Path

from vllm.distributed import get_pp_group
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
