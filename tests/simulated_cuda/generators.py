"""Random number generators that have a device. All of them draw the CPU's numbers."""

import torch

_HostGenerator = torch.Generator
_on_gpu = set()  # the identities of those that were made for a GPU


class _AcceptsHostGenerators(type(_HostGenerator)):
    """Keeps `isinstance(value, torch.Generator)` true for the generators that torch makes itself."""

    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AcceptsHostGenerators):
    def __new__(cls, device="cpu"):
        self = _HostGenerator.__new__(cls)
        self._device = torch.device(device)
        if self._device.type == "cuda":
            _on_gpu.add(self._cdata)
        else:
            _on_gpu.discard(self._cdata)  # a freed generator may have had this identity
        return self

    @property
    def device(self):
        return self._device


def device_type_of(generator):
    return "cuda" if generator._cdata in _on_gpu else "cpu"
