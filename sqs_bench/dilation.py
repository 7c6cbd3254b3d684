"""Measures a draft inside a GPU's verifier with no GPU, by slowing all else to match the draft's pace on a CPU."""

import timeit
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from sqs_bench.links import Profile
from sqs_bench.pass_time import PassTime
from sqs_core.drafting.model import Decoders
from sqs_core.model.bundle import Bundle

STATED_ROWS = 4  # Of a step whose time is stated. Wider ones cost more.
_CONTEXT = 128
_STEPS = 60


@dataclass(frozen=True)
class Dilation:
    factor: float

    @classmethod
    def for_step(cls, draft: Bundle, threads: int, step_ms: float) -> "Dilation":
        model = Decoders(draft, "cpu", threads, draft.manifest.context).new_model(draft.manifest.vocabulary.size, True)
        context = min(_CONTEXT, draft.manifest.context - STATED_ROWS)
        model.run([0] * context, 0, False, None)

        def step() -> None:
            model.keep(context, ())
            model.run([0] * STATED_ROWS, STATED_ROWS, False, None)

        return cls(1000 * median(timeit.repeat(step, number=1, repeat=_STEPS)) / step_ms)

    def of_pass(self, pass_time: PassTime) -> PassTime:
        costs = {name: getattr(pass_time, name) * self.factor for name in ("pass_ms", "row_ms", "cache_us")}
        return replace(pass_time, **costs)

    def of_link(self, link: Profile) -> Profile:
        delays = {"rtt_ms": link.rtt_ms * self.factor, "jitter_ms": link.jitter_ms * self.factor}
        return replace(link, **delays, up_kbit=link.up_kbit / self.factor, down_kbit=link.down_kbit / self.factor)

    def undo(self, run: dict[str, Any], host_s: float) -> dict[str, Any]:
        """A run's times at full speed. The verifier's own Python, which took `host_s`, would be no quicker on a GPU."""
        times = {name: run[name] / self.factor for name in ("first_token_s", "decode_s", "total_s", "server_draft_s")}
        restored = host_s * (1 - 1 / self.factor)
        times |= {name: times[name] + restored for name in ("decode_s", "total_s")}
        extra = {"gaps": [gap / self.factor for gap in run["gaps"]], "dilated_s": run["decode_s"] / self.factor}
        return run | times | extra
