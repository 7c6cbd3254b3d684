"""The draft alone. Its text does not have the target's distribution, and is labelled so."""

from edge_runtime.drafting import Event, Report
from sqs_core.drafting.tree import Tree
from sqs_core.method.noise import draw, position_key
from sqs_core.method.sampling import distribution
from sqs_core.wire.messages import Open


class LocalDrafter:
    wake_at: float | None = None

    def __init__(self, tree: Tree, opening: Open) -> None:
        self._tree = tree
        self._opening = opening

    def report(self) -> Report:
        return Report("")

    def handle(self, event: Event) -> None:
        """With no cloud, there are none."""

    def poll(self, now: float) -> int | None:
        root = self._tree.root
        if root.logits is None:
            return None
        token = draw(distribution(root.logits, self._opening.sampling), position_key(self._opening.seed, root.length))
        self._tree.commit([token])
        return token

    def step(self, now: float) -> bool:
        if self._tree.root.length >= self._opening.max_length or not self._tree.fits(self._tree.root):
            return False
        self._tree.expand([self._tree.root])
        return True
