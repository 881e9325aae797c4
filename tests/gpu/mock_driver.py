"""A libcuda.so.1 whose GPU is the simulator, so that the real cuda-bindings carries each call.

It keeps the driver's rules that a program could break: a current context, a block of one thread, graphs that are
chains, and an order between streams that use the same memory. Once installed, it stays for the whole process.
"""

import ctypes
import itertools
import subprocess
import threading
import traceback
from ctypes import POINTER, c_float, c_int, c_uint, c_uint64, c_void_p
from types import SimpleNamespace

import numpy as np
import torch

from tilewright.targets.cuda import device
from tilewright.targets.cuda.assembler import Assembler
from tilewright.targets.cuda.sim.kernel import SimulatedKernel
from tilewright.targets.cuda.tile_ir.types import type_of
from tilewright.targets.gpu.replay import Launch, Span

SHIM = """
void *(*lookup)(const char *);
int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long long flags, int *status) {
    *found = lookup(name);
    return 0;
}
"""
OUT_OF_MEMORY, UNKNOWN, RELAXED = 2, 999, 2
ATTRIBUTES = {16: 132, 13: 1_755_000, 36: 2_619_000, 37: 5120}  # multiprocessors, clocks and the width of the bus
NEED_NO_CONTEXT = ("cuDriverGetVersion", "cuInit", "cuDevice", "cuCtxPush")


class Config(ctypes.Structure):
    _fields_ = (("sizes", c_uint * 7), ("stream", c_void_p), ("attributes", POINTER(c_int)), ("count", c_uint))


class NodeParameters(ctypes.Structure):
    _fields_ = (("function", c_void_p), ("sizes", c_uint * 7), ("parameters", c_void_p))


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


class Driver:
    def __init__(self):
        self.version, self.count, self.capability, self.memory_bytes = 13000, 2, (9, 0), 1 << 30
        self.texts, self.objects, self.blocks, self.capturing = {}, {}, {}, set()
        #: The names of the functions that were called, and what was wrong with any call.
        self.calls, self.faults = [], []
        #: The address and size of each of torch's tensors that a program has been given.
        self.lent = []
        self.streams, self.clock, self._handles, self._local = [], 0, itertools.count(16), threading.local()
        #: For each stream, the latest time of each other that it follows; and for a block, who last wrote it.
        self._follows, self._writers, self._callbacks, self._turn = {}, {}, [], threading.RLock()

    def _new(self, address, thing):
        self.objects[handle := next(self._handles)] = thing
        put(address, handle)

    def _use(self, stream, address, writes):
        start = next((x for x, block in self.blocks.items() if x <= address < x + block.nbytes), None)
        other, time = self._writers.get(start, (stream, 0))
        assert other == stream or self._follows.get(stream, {}).get(other, 0) >= time, "two streams are in no order"
        if start and writes:
            self._writers[start] = stream, self.clock
        ends = (x + count for x, count in reversed(self.lent) if x <= address < x + count)
        return Span(address, (start + self.blocks[start].nbytes if start else next(ends, 1 << 47)) - address)

    def cuDriverGetVersion(self, out):
        put(out, self.version, c_int)

    def cuInit(self, flags):
        pass

    def cuDeviceGetCount(self, out):
        put(out, self.count, c_int)

    def cuDeviceGet(self, out, index):
        put(out, index, c_int)

    def cuDeviceGetAttribute(self, out, attribute, device):
        put(out, (ATTRIBUTES | dict(zip((75, 76), self.capability, strict=True)))[attribute & 0xFFFF], c_int)

    def cuDevicePrimaryCtxRetain(self, out, device):
        self._new(out, "context")

    def cuCtxPushCurrent(self, context):
        self._local.depth = getattr(self._local, "depth", 0) + 1

    def cuCtxPopCurrent(self, out):
        self._local.depth -= 1

    def cuThreadExchangeStreamCaptureMode(self, mode):
        mode = c_int.from_address(mode)
        mode.value, self._local.mode = getattr(self._local, "mode", 0), mode.value

    def cuStreamIsCapturing(self, stream, out):
        put(out, stream in self.capturing, c_int)

    def cuMemAlloc(self, out, count):
        if count > self.memory_bytes:
            return OUT_OF_MEMORY
        raw = np.full(count + 256, 0xFF, np.uint8)
        block = raw[-raw.ctypes.data % 256 :][:count]
        self.blocks[block.ctypes.data] = block
        return put(out, block.ctypes.data)

    def cuMemFree(self, address):
        assert address not in self._writers, "memory is freed while it may be in use"
        assert not self.capturing or getattr(self._local, "mode", 0) == RELAXED, "a capture is spoilt"
        del self.blocks[address]

    def cuMemGetInfo(self, free, total):
        put(free, self.memory_bytes)

    def cuMemcpyHtoDAsync(self, target, source, count, stream):
        assert count <= self._use(stream, target, True).nbytes
        ctypes.memmove(target, source, count)

    def cuMemcpyDtoHAsync(self, target, source, count, stream):
        assert count <= self._use(stream, source, False).nbytes
        ctypes.memmove(target, source, count)

    def _wait(self, done):
        self._writers = {x: (by, time) for x, (by, time) in self._writers.items() if done.get(by, -1) < time}

    def cuStreamSynchronize(self, stream):
        self._wait(self._follows.get(stream, {}) | {stream: self.clock})

    def cuEventSynchronize(self, event):
        self._wait(self.objects[event])

    def cuEventCreate(self, out, flags):
        self._new(out, {})

    def cuEventRecord(self, event, stream):
        self.objects[event] = self._follows.get(stream, {}) | {stream: self.clock}

    def cuStreamWaitEvent(self, stream, event, flags):
        self._follows[stream] = self._follows.get(stream, {}) | self.objects[event]

    def cuEventElapsedTime(self, out, start, end):
        put(out, max(self.objects[end].values()) - max(self.objects[start].values()), c_float)

    def _destroy(self, handle):
        del self.objects[handle]

    cuEventDestroy = cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = _destroy

    def cuModuleLoadData(self, out, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        self._new(out, "module")

    def cuModuleGetFunction(self, out, module, name):
        self._new(out, SimulatedKernel(self.texts[ctypes.string_at(name).decode()]))

    def _launch_of(self, function, sizes, parameters):
        kernel = self.objects[function]
        assert list(sizes[1:]) == [1, 1, 1, 1, 1, 0]
        kinds = [c_uint64 if type_of(each).is_pointer else c_int for each in kernel.body.args]
        places = (c_void_p * len(kinds)).from_address(parameters)
        values = [kind.from_address(place).value for kind, place in zip(kinds, places, strict=True)]
        return function, sizes[0], values[: kinds.count(c_uint64)], values[kinds.count(c_uint64) :]

    def _run(self, stream, function, blocks, addresses, sizes):
        """A kernel takes a millisecond for each block."""
        self.clock, kernel = self.clock + blocks, self.objects[function]
        self.streams.append(stream)
        spans = [self._use(stream, address, number in kernel.written) for number, address in enumerate(addresses)]
        spans[:1] = [spans[0]._replace(nbytes=(1 << 47) - addresses[0])] if "checksum" in kernel.symbol else spans[:1]
        kernel.run(Launch(kernel, blocks, spans, sizes))

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        config = Config.from_address(config)
        assert (config.count and (config.attributes[0], config.attributes[2])) == (
            (6, 1) if self.capability[0] > 8 else 0
        )
        self._run(config.stream or 0, *self._launch_of(function, config.sizes, parameters))

    def cuGraphCreate(self, out, flags):
        """For each node, the one before it."""
        self._new(out, {})

    def _add(self, out, graph, work):
        self._new(out, work)
        self.objects[graph][c_uint64.from_address(out).value] = None

    def _node_of(self, given):
        given = NodeParameters.from_address(given)
        return self._launch_of(given.function, given.sizes, given.parameters)

    def cuGraphAddKernelNode(self, out, graph, dependencies, count, given):
        self._add(out, graph, self._node_of(given))

    def cuGraphAddEventRecordNode(self, out, graph, dependencies, count, event):
        self._add(out, graph, event)

    def cuGraphAddDependencies(self, graph, first, second, edge, count):
        first, second = (c_uint64.from_address(each).value for each in (first, second))
        overlaps = self.capability[0] > 8 and all(isinstance(self.objects[each], tuple) for each in (first, second))
        assert ctypes.string_at(edge, 8) == bytes([overlaps, 0, overlaps, 0, 0, 0, 0, 0]) and count == 1
        self.objects[graph][second] = first

    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        following, node, chain = {before: node for node, before in self.objects[graph].items()}, None, {}
        while node := following.get(node):
            chain[node] = self.objects[node]
        assert len(chain) == len(self.objects[graph]), "some nodes are in no order"
        self._new(out, chain)

    def cuGraphExecKernelNodeSetParams(self, graph, node, given):
        assert node in self.objects[graph]
        self.objects[graph][node] = self._node_of(given)

    def cuGraphLaunch(self, graph, stream):
        for work in self.objects[graph].values():
            self._run(stream, *work) if isinstance(work, tuple) else self.cuEventRecord(work, stream)

    def _callback(self, name):
        function = getattr(self, name := name.decode(), None)

        def call(*arguments):
            try:
                with self._turn:
                    self.calls.append(name)
                    assert name.startswith(NEED_NO_CONTEXT) or getattr(self._local, "depth", 0), "there is no context"
                    return function(*arguments) or 0
            except Exception:
                self.faults.append(traceback.format_exc())
                return UNKNOWN

        if function is None:
            return None
        self._callbacks.append(ctypes.CFUNCTYPE(c_int, *[c_uint64] * (function.__code__.co_argcount - 1))(call))
        return ctypes.cast(self._callbacks[-1], c_void_p).value

    def install(self, folder, patch):
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "libcuda.so.1", "-xc", "-"]
        subprocess.run(command, input=SHIM, text=True, check=True)
        self._lookup = ctypes.CFUNCTYPE(c_void_p, ctypes.c_char_p)(self._callback)
        library = ctypes.CDLL(folder / "libcuda.so.1", ctypes.RTLD_GLOBAL)
        c_void_p.in_dll(library, "lookup").value = ctypes.cast(self._lookup, c_void_p).value
        assemble, span = Assembler.__call__, device.span_of

        def noting(assembler, kernels):
            made = assemble(assembler, kernels)
            self.texts |= {each.symbol: each.text for each in made}
            return made

        patch.setattr(Assembler, "__call__", noting)
        patch.setattr(device, "span_of", lambda x: self.lent.append(span(x)[:2]) or span(x))


class Tensors:
    """Makes torch say that some of the CPU's tensors are on a GPU."""

    def __init__(self, patch):
        self._places, self._local, empty = {}, threading.local(), torch.empty

        def on_gpu(*shape, device=None, **rest):
            is_for_gpu = str(device).startswith("cuda")
            made = empty(*shape, device="cpu" if is_for_gpu else device, **rest)
            return self.put(made, int(device[-1])) if is_for_gpu else made

        def copy(x, clone=torch.Tensor.clone, **how):
            return self.put(clone(x, **how), x.get_device()) if x.is_cuda else clone(x, **how)

        patch.setattr(torch, "empty", on_gpu)
        patch.setattr(torch.Tensor, "clone", copy, raising=False)
        patch.setattr(torch.Tensor, "is_cuda", property(lambda x: self._gpu_of(x) >= 0), raising=False)
        patch.setattr(torch.Tensor, "get_device", lambda x: self._gpu_of(x), raising=False)
        cuda = SimpleNamespace(current_device=int, current_stream=lambda _: SimpleNamespace(cuda_stream=self.stream))
        for module in "finding", "device":
            patch.setattr(f"tilewright.targets.cuda.{module}.torch_cuda", lambda: cuda)

    @property
    def stream(self):
        return getattr(self._local, "stream", 0)

    def use_stream(self, stream):
        self._local.stream = stream

    def _gpu_of(self, x):
        with torch._C.DisableTorchFunction():
            return self._places.get(x.untyped_storage()._cdata, [-1])[0] if torch._C._has_storage(x) else -1

    def put(self, x, index=0):
        """A tensor, or all of a module's."""
        for each in x.state_dict().values() if isinstance(x, torch.nn.Module) else [x]:
            self._places[each.untyped_storage()._cdata] = index, each.untyped_storage()
        return x
