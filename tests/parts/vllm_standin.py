"""Run as a program, this is the engine's process with an ONNX bundle in vLLM's place. All else in it is the real code.

Its KV blocks hold tokens, and each pass reads its texts back from them. So a wrong block or start gives wrong logits.
"""

import argparse
import asyncio
import json
from pathlib import Path

import numpy as np
import torch

from cloud_verifier.backends.vllm.facts import Facts
from cloud_verifier.backends.vllm.messages import PassDecoder
from cloud_verifier.backends.vllm.relay import IDLE, Relay
from cloud_verifier.backends.vllm.sampling import PassSampler
from sqs_core.model import decoder
from sqs_core.model.bundle import Bundle

BLOCK = 8


class Worker:
    def __init__(self, model, options):
        self.model, self.options = model, options
        self.decoder, self.sampler = PassDecoder(), PassSampler(torch.device("cpu"))
        self.blocks = np.full((1 + options.blocks, BLOCK), -1)

    @torch.inference_mode()
    def run_pass(self, message):
        work, logits = self.decoder.decode(message), []
        for cache in work.released:
            self.blocks[cache.blocks] = -1
        for rows in work.batch:
            places = np.add.outer(np.array(rows.cache.blocks) * BLOCK, range(BLOCK)).ravel()[: rows.end]
            fresh = places[rows.start :]
            stale = self.options.cannot_roll_back & (self.blocks.flat[fresh] >= 0)
            self.blocks.flat[fresh] = np.where(stale, self.blocks.flat[fresh], rows.tokens)
            text = self.blocks.flat[places].tolist()
            logits.append(torch.tensor(self.model.run(self.model.open(), text, len(text))[rows.root :]))
        return self.sampler.reply(work, torch.cat(logits).__getitem__)


class StandIn:
    """Each pass is noted in the file `entered` of the folder `--gate`, and then waits while that has a file `hold`."""

    alive = True

    def __init__(self, options):
        model = decoder.Decoder(Bundle(options.bundle), threads=1)
        config = Path(options.model, "config.json").read_text()
        self.gate, self.lockstep = options.gate, options.lockstep
        self.workers = [Worker(model, options) for _ in range(options.ranks)]
        self.facts = Facts(
            runtime="stand-in",
            device="cpu",
            precision="fp32",
            variant="",
            files=config,
            context=model.context,
            width=json.loads(config)["vocab_size"],
            ranks=options.ranks,
            stages=options.stages,
            max_requests=16,
            max_rows=512,
            graph_sizes=[1, 2, 4, 8],
            decode_graphs=True,
            blocks=options.blocks,
            block_tokens=BLOCK,
            block_bytes=1000,
        )

    async def run(self, rank, message):
        reply = b"" if message == IDLE else self.workers[rank].run_pass(message)
        if self.gate:
            with (self.gate / "entered").open("a") as log:
                print(f"{rank}{'-idle' if message == IDLE else ''}", file=log)
            while (self.gate / "hold").exists():
                await asyncio.sleep(0.01)
        return reply

    def close(self):
        pass


async def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("revision")
    parser.add_argument("--dtype")
    for name in ("--bundle", "--gate"):
        parser.add_argument(name, type=Path)
    for name, default in (("--ranks", 1), ("--stages", 1), ("--blocks", 400)):
        parser.add_argument(name, type=int, default=default)
    for name in ("--lockstep", "--cannot-roll-back"):
        parser.add_argument(name, action="store_true")

    async def load():
        return StandIn(parser.parse_args())

    torch.set_num_threads(1)
    await Relay().serve(load)


if __name__ == "__main__":
    asyncio.run(main())
