"""The draft alone. Its text does not have the target's distribution, and is labelled so."""

import time
from collections.abc import AsyncGenerator

from edge_runtime.drafting.tree import Tree
from edge_runtime.remote import Arrival
from edge_runtime.worker import Worker
from sqs_core.noise import draw, position_key
from sqs_core.sampling import distribution
from sqs_core.wire.messages import Open


async def local_tokens(worker: Worker, opening: Open) -> AsyncGenerator[Arrival, None]:
    """Tokens until the draft's context is full. The caller stops sooner."""

    def step(tree: Tree) -> int | None:
        tree.expand([tree.root])
        if tree.root.logits is None:
            return None
        token = draw(distribution(tree.root.logits, opening.sampling), position_key(opening.seed, tree.root.length))
        tree.commit([token])
        return token

    tree = await worker.call(lambda: worker.take_tree(opening, opening.repeatable))
    try:
        while tree.fits(tree.root):
            if (token := await worker.call(lambda: step(tree))) is not None:
                yield [(token, "local")], time.monotonic()
    finally:
        await worker.call(lambda: worker.return_tree(opening, tree))
