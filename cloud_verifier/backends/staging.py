"""Takes a pass's inputs to the device in one copy, and to the same addresses whenever their shapes recur."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Arrays = dict[str, NDArray[Any]]
StagedTensors = dict[str, Tensor]

_ALIGNMENT = 16  # Bytes.


def bucket(count: int) -> int:
    """The next size of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..."""
    power = 1 << (max(count, 1) - 1).bit_length()
    return power * 3 // 4 if 1 < count <= power * 3 // 4 else power


class Staging:
    """The caller must read something back from the device between one upload and the next."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[Any, ...], tuple[Tensor, Tensor, Arrays, StagedTensors]] = {}

    def upload(self, arrays: Arrays) -> StagedTensors:
        layout = tuple([(name, array.shape) for name, array in arrays.items()])
        if layout not in self._buffers:
            self._buffers[layout] = self._allocate(arrays)
        host, device, host_views, device_views = self._buffers[layout]
        for name, array in arrays.items():
            host_views[name][...] = array
        device.copy_(host, non_blocking=True)
        return device_views

    def _allocate(self, arrays: Arrays) -> tuple[Tensor, Tensor, Arrays, StagedTensors]:
        starts = np.cumsum([0] + [-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT for array in arrays.values()]).tolist()
        host = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        device = torch.empty_like(host, device=self._device)

        def views(buffer: Tensor) -> StagedTensors:
            return {
                name: buffer[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
                for (name, array), start in zip(arrays.items(), starts, strict=False)
            }

        return host, device, {name: view.numpy() for name, view in views(host).items()}, views(device)
