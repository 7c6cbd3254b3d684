"""Times the sampler of the backends whose logits come to the host, on a vocabulary of Qwen's size: `make host-time`."""

import time
from statistics import median

import numpy as np

from cloud_verifier.backends import Rows
from cloud_verifier.backends.samplers.reference import LogitDraws
from cloud_verifier.engine.hints.sources.rows import RowHints
from sqs_core.method.sampling import Sampling

_VOCABULARY = 151_936
_SETTINGS = {
    "temperature 0.7": Sampling(0.7),
    "Llama 3's: top-p": Sampling(0.6, top_p=0.9),
    "Qwen2.5's: top-k, top-p and a penalty": Sampling(0.7, 20, 0.8, repetition_penalty=1.05),
    "temperature 0.7 and a penalty": Sampling(0.7, presence_penalty=0.5),
}


def main():
    random = np.random.default_rng(0)
    logits = 2 * random.standard_normal((200, 1, _VOCABULARY), np.float32)
    logits[:, :, random.integers(_VOCABULARY, size=40)] += 10 + random.exponential(3, (200, 1, 40))  # The likely few.
    text = random.integers(_VOCABULARY, size=1000).tolist()
    print("median ms: a draw, and the likeliest tokens that hints learn from")
    for name, sampling in _SETTINGS.items():
        draw_s, top_s = [], []
        for key, row in enumerate(logits):
            rows = Rows(None, text, 999, text[-1:], [-1], [key], sampling, 500, top=RowHints.top, normalised=False)
            draws = LogitDraws(row, rows)
            for read, seconds in ((draws.token, draw_s), (draws.top, top_s)):
                started = time.perf_counter()
                read(0)
                seconds.append(time.perf_counter() - started)
        print(f"{1000 * median(draw_s):.2f}  {1000 * median(top_s):.2f}  {name}")


if __name__ == "__main__":
    main()
