"""What is compared, and at what costs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from edge_runtime import defaults
from edge_runtime.drafting.timing import FRAME_OVERHEAD, Timing
from sqs_bench.links import Profile
from sqs_bench.pass_time import PassTime
from sqs_bench.prompts import BenchPrompt
from sqs_bench.rig import Pair

QS = "QS"
K_SQS = "K-SQS"
C_SQS = "C-SQS"
OWN = "own sparsifier"
FIXED = "fixed β"
CARRIED = "carried β"
EDGE_DEFAULTS = "the edge's defaults"

_REPLY_BYTES = FRAME_OVERHEAD + 2  # A verdict or a pass's tokens, with its headers.


@dataclass(frozen=True)
class Setting:
    family: str
    name: str
    options: Mapping[str, Any] = field(compare=False)  # Keywords of `Client.generate`.

    @property
    def key(self) -> str:
        """All that decides its scores."""
        return json.dumps({**self.options, "carried": self.family == CARRIED}, sort_keys=True)


@dataclass(frozen=True)
class StudyCosts:
    step_ms: float  # Of the draft.
    pass_time: PassTime

    def timing(self, link: Profile) -> Timing:
        """The round trip includes a reply's time on the downlink."""
        return Timing(
            step=self.step_ms / 1000,
            round_trip=(link.rtt_ms + 8 * _REPLY_BYTES / link.down_kbit) / 1000,
            byte=8 / link.up_kbit / 1000,
            target_pass=(self.pass_time.pass_ms + self.pass_time.row_ms) / 1000,
            row=self.pass_time.row_ms / 1000,
        )

    def cloud_ms(self, link: Profile) -> float:
        """For each token that the cloud streams alone."""
        return max(self.pass_time.pass_ms + self.pass_time.row_ms, 8 * _REPLY_BYTES / link.down_kbit)

    def __str__(self) -> str:
        return f"{self.step_ms:g} ms a draft step, {self.pass_time}"


@dataclass(frozen=True, kw_only=True)
class StudyPlan:
    pair: Pair
    prompts: Sequence[BenchPrompt]
    max_tokens: int
    seed: int
    temperatures: Sequence[float]  # Rising, as are the next four.
    keeps: Sequence[int]
    betas: Sequence[float]
    lengths: Sequence[int]  # Of a round. Each setting gets the best of them.
    rates: Sequence[float]  # Of the map's uplink, in kbit/s.
    alpha: float
    eta: float
    resolution: int
    budget: int
    sparsifier: str | None
    links: Mapping[str, Profile]
    costs: StudyCosts

    @property
    def settings(self) -> list[Setting]:
        def setting(family: str, name: str, scheme: str, **options: float) -> Setting:
            return Setting(family, name, {"scheme": scheme, "resolution": self.resolution, **options})

        moving = {"alpha": self.alpha, "eta": self.eta}
        shipped = {"alpha": defaults.ALPHA, "eta": defaults.ETA, "beta": defaults.BETA}
        return [
            setting(QS, QS, "qs"),
            *(setting(K_SQS, f"{K_SQS}, K = {keep}", "k-sqs", keep=keep) for keep in self.keeps),
            *(setting(C_SQS, f"{C_SQS} from β = {beta:g}", "c-sqs", beta=beta, **moving) for beta in self.betas),
            *(setting(FIXED, f"β fixed at {beta:g}", "c-sqs", beta=beta, eta=0) for beta in self.betas),
            setting(CARRIED, f"β carried on from {self.betas[-1]:g}", "c-sqs", beta=self.betas[-1], **moving),
            setting(EDGE_DEFAULTS, "c-sqs by default", "c-sqs", resolution=defaults.RESOLUTION, **shipped),
            setting(EDGE_DEFAULTS, "k-sqs by default", "k-sqs", resolution=defaults.RESOLUTION, keep=defaults.KEEP),
            *([setting(OWN, self.sparsifier, self.sparsifier)] if self.sparsifier else ()),
        ]

    def family(self, name: str) -> list[Setting]:
        return [setting for setting in self.settings if setting.family == name]

    @property
    def sweep(self) -> list[Profile]:
        """The link with the shortest round trip, which suits rounds best, at each rate."""
        nearest = min(self.links.values(), key=lambda link: link.rtt_ms)
        return [replace(nearest, up_kbit=rate) for rate in self.rates]


def describe(link: Profile) -> str:
    rate = f"{link.up_kbit:g} kbit/s" if link.up_kbit < 1000 else f"{link.up_kbit / 1000:g} Mbit/s"
    return f"{rate} up, {link.rtt_ms:g} ms round trip"
