"""Rounds weights so that the error falls where a layer's inputs are small.

A transformer's activations have a few very large directions, and plain rounding error along those is most of what
quantisation loses. As in GPTQ (Frantar et al.), columns are rounded in turn and the later ones make up for the error
so far. Tracking only the largest directions keeps this to a fraction of a forward pass.
"""

import numpy as np
from numpy.typing import NDArray

from sqs_core.checkpoint.weights import Array

_DIRECTIONS = 48
_COLUMNS = 16  # Rounded together.
_ROWS = 2048  # Worked on together, to stay in the processor's cache.


def round_weights(weight: Array, step: Array, limits: tuple[int, int], inputs: Array) -> NDArray[np.int8]:
    """Return whole levels within `limits`, such that levels × step acts on `inputs` [samples, inputs] as `weight` does.

    `weight` is [outputs, inputs], and `step` is [outputs, groups] for equal groups of inputs.
    """
    width = weight.shape[1]
    samples = inputs.astype(np.float64)
    energies, eigenvectors = np.linalg.eigh(samples @ samples.T)  # Smallest first.
    count = min(_DIRECTIONS, len(energies), width // 2)
    basis = samples.T @ eigenvectors[:, -count:]  # [inputs, directions], each as long as the samples are along it.
    # The energy outside those directions, taken as spread evenly, is what a correction costs.
    rest = 2 * max(energies[:-count].sum(), 1e-6 * energies.sum(), 1e-30) / width
    spans = [slice(start, start + _COLUMNS) for start in range(0, width, _COLUMNS)]
    remaining = basis.T @ basis + rest * np.eye(count)
    gains = []  # For each span, its share of the least-squares correction by all columns not yet rounded.
    for span in spans:
        gains.append(np.linalg.solve(remaining, basis[span].T).T.astype(np.float32))
        remaining -= basis[span].T @ basis[span]
    basis = basis.astype(np.float32)

    levels = np.empty(weight.shape, np.int8)
    for first in range(0, len(weight), _ROWS):
        rows = slice(first, first + _ROWS)
        columns = weight[rows].T.copy()
        steps = step[rows].T.copy()
        error = np.zeros((count, columns.shape[1]), np.float32)
        for span, gain in zip(spans, gains, strict=True):
            unit = steps[span.start * len(steps) // width]
            rounded = np.clip(np.rint((columns[span] - gain @ error) / unit), *limits)
            error += basis[span].T @ (rounded * unit - columns[span])
            columns[span] = rounded
        levels[rows] = columns.T
    return levels
