"""Runs in vLLM's engine core, so that a pass can enter a pipeline before the last one has left it.

The core makes one call to its workers at a time. But when a call returns a future, it goes on, and answers later.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.v1.executor import Executor


class PipelinedExecutor:
    """Builds the executor that vLLM would have chosen, with passes that do not block. vLLM pickles it by name."""

    def __new__(cls, config: Any) -> Any:
        collector = ThreadPoolExecutor(1, "replies")  # vLLM's futures end only when they are waited for, and in order.
        stages = threading.Semaphore(config.parallel_config.pipeline_parallel_size)  # Workers have buffers for no more.

        class Pipelined(Executor.get_class(config)):  # type: ignore[misc]
            def collective_rpc(self, method: Any, *arguments: Any, **options: Any) -> Any:
                if method != "run_pass":
                    return super().collective_rpc(method, *arguments, **options)
                stages.acquire()
                replies = collector.submit(super().collective_rpc(method, *arguments, **options, non_block=True).result)
                replies.add_done_callback(lambda _: stages.release())
                return replies

        return Pipelined(config)
