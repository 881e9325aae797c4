"""Stands for ttnn's traces, which crash the mock device. It replays their values, and holds a program to their rules.

The rules are those of tt-metal's report "Advanced Performance Optimizations for Models", and of the library's errors.
It runs under ttnn's Python, beside `run_folders`.
"""

import weakref
from collections import Counter

import torch

_TRANSFERS = ("to_device", "from_device", "from_torch", "to_torch", "full", "prepare_conv_weights")


def _signature(name, args, kwargs):
    def of(x):
        return (
            [*map(of, x)]
            if isinstance(x, list)
            else (x.real.shape, x.real.memory_config())
            if hasattr(x, "real") and hasattr(x, "fill")
            else x
        )

    return repr((name, [*map(of, args)], {key: of(x) for key, x in kwargs.items()}))


class Traces:
    def __init__(self):
        self.counts = Counter()
        self._compiled, self._traces, self._open = set(), {}, None
        #: The card's tensors, and their addresses at the end of the last capture. A replay may write anywhere else.
        self._tensors, self._settled = weakref.WeakSet(), set()

    def _addresses(self):
        return {twin.real.buffer_address() for twin in self._tensors if twin.real.is_allocated()}

    def saw(self, name, args, kwargs):
        if self._open is None:
            self.counts["ops"] += name not in _TRANSFERS and name != "deallocate"
            self._compiled.add(_signature(name, args, kwargs))
        else:
            assert name not in _TRANSFERS, f"a trace cannot hold {name}"
            assert _signature(name, args, kwargs) in self._compiled, f"{name} was not compiled before its capture"

    def made(self, twin, compute):
        if self._open is not None:
            twin.fill(torch.full_like(twin.values, 77))  # a capture computes nothing
            self._open.append((twin, compute))
        if twin.real.device() is not None:
            self._tensors.add(twin)
        return twin

    def begin_trace_capture(self, device, *, cq_id):
        assert self._open is None
        self._open = []
        self.counts["captures"] += 1
        return self.counts["captures"]

    def end_trace_capture(self, device, trace, *, cq_id):
        self._traces[trace], self._open = self._open, None
        self._settled = self._addresses()

    def execute_trace(self, device, trace, *, cq_id, blocking):
        late = self._addresses() - self._settled
        assert self._open is None and not late, "a replay may overwrite a tensor that was allocated after its capture"
        self.counts["replays"] += 1
        for twin, compute in self._traces[trace]:
            twin.fill(compute())

    def release_trace(self, device, trace):
        del self._traces[trace]

    def copy_host_to_device_tensor(self, host, persistent):
        assert self._open is None and persistent.real.is_allocated()
        assert (host.real.shape, host.dtype, host.layout) == (
            persistent.real.shape,
            persistent.dtype,
            persistent.layout,
        )
        persistent.fill(host.values)
