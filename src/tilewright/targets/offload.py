"""A base for a device that runs TTIR ops one at a time. The host runs the rest, and the work on weights."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from tilewright.graph.algebra import algebra_passes
from tilewright.graph.algebra.costs import CostModel, Roofline
from tilewright.graph.const_eval import ConstEval, entries_of
from tilewright.graph.hoist import SPARSE, Hoist, has_sparse_kernel
from tilewright.graph.mesh.unroll import UnrollMesh
from tilewright.graph.unroll_scans import UnrollScans
from tilewright.ir.definition import TableOp
from tilewright.ir.functions import MAIN, entries, functions, rebuilt, returned, types_of
from tilewright.ir.passes import DEVICE_GRAPH, Compilation, Stage
from tilewright.ir.spelling import printed
from tilewright.ir.text import parse_ttir
from tilewright.ir.types import spec_of
from tilewright.loops.launches import LaunchPlan, plan_launches
from tilewright.loops.nest import Call, Flow, new_array
from tilewright.loops.placement import Callee
from tilewright.options import Options
from tilewright.runtime.arrays import Array
from tilewright.runtime.executable import Binder, Entry, Executable, Memory, Weights
from tilewright.runtime.saved import Saved
from tilewright.targets.cpu.host import graph_passes, on_host
from tilewright.targets.interface import Artifact, Device, Target, Unit


class OffloadDevice(Device, Memory):
    @abstractmethod
    def read(self, buffer: Any) -> Array:
        """A copy of its bytes, on the host."""

    @abstractmethod
    def copy(self, source: Any, target: Any) -> None: ...

    @abstractmethod
    def launch(self, kernel: Any, buffers: Sequence[Any]) -> None:
        """Runs what `OffloadTarget.kernel` gave, on the buffers of its op's operands and then of its results."""

    def load(self, artifact: "_Plans") -> Executable:
        return _Replay(artifact, self)


class DeviceConstEval(ConstEval):
    """Moves the host's work on the weights to functions of its own, which run once."""

    name = "device-const-eval"
    takes = DEVICE_GRAPH


class OffloadTarget(Target):
    #: For ``saturate``. By default, that of a small accelerator.
    costs: CostModel = Roofline(1e12, weight_bytes=1e11, cached_bytes=1e11, launch_seconds=5e-6, columns=1)

    @abstractmethod
    def refusal(self, op: TableOp) -> str | None:
        """Why the host must run an op."""

    @abstractmethod
    def kernel(self, op: TableOp) -> Any:
        """Compiles an op that is not refused."""

    def _refusals(self, ops: Sequence[Operation]) -> dict[Operation, str]:
        def refusal(op: Operation) -> str | None:
            if not isinstance(op, TableOp):
                return "it is control flow"
            return SPARSE if has_sparse_kernel(op) else self.refusal(op)

        return {op: reason for op in ops if (reason := refusal(op))}

    def pipeline(self, options: Options) -> list[Stage]:
        hoist = Hoist(self._refusals, device_fills=False)
        return [
            Stage("ttir"),
            Stage("optimized", [*algebra_passes(options, self.costs), UnrollScans(), UnrollMesh(), *graph_passes()]),
            Stage("hoisted", [hoist, DeviceConstEval()]),
        ]

    def build(self, unit: Unit, options: Options) -> Artifact:
        return _Plans(self, unit, options)


class _Plans(Artifact):
    """A launch plan for each entry function. A launch is of one op's kernel, or of a function for the host."""

    def __init__(self, target: OffloadTarget, unit: Unit, options: Options) -> None:
        self._target, self._ttir, self.options = target, unit.ttir, options
        self.arguments, self.results = types_of(entries(module := unit.take_module())[0])
        (compilation := Compilation(module, stages := target.pipeline(options))).run_to(stages[-1].name)
        self._functions = {function.sym_name.data: function for function in functions(compilation.module)}
        self.kernels, self.host_functions = dict[str, Any](), dict[str, Any]()
        self.plans = {function.sym_name.data: self._plan(function) for function in entries(module)}
        self.entries = entries_of(module, self.arguments, self.results, self._entry)

    def _callee(self, op: Operation) -> str:
        if isinstance(op, TableOp):
            self.kernels[name := f"{op.name} {len(self.kernels)}"] = self._target.kernel(op)
            return name
        assert isinstance(op, func.CallOp)
        if (name := str(op.callee.string_value())) not in self.host_functions:
            alone = ModuleOp([rebuilt(self._functions[name].clone(), MAIN, [])])
            self.host_functions[name] = on_host(alone, self.options.threads), list(map(spec_of, op.operands))
        return name

    def _plan(self, function: func.FuncOp) -> LaunchPlan:
        *ops, _ = function.body.block.ops
        arrays = {x: new_array(*spec_of(x)) for x in (*function.args, *(x for op in ops for x in op.results))}
        calls = [
            Call(
                self._callee(op),
                tuple(arrays[x].storage.whole for x in op.operands),
                tuple(arrays[x].storage for x in op.results),
            )
            for op in ops
        ]
        flow = Flow([arrays[x] for x in function.args], calls, [arrays[x] for x in returned(function)])
        return plan_launches(flow, {}, lambda _: Callee({}, None))

    def _entry(self, function: func.FuncOp, _arguments: int) -> tuple[list[int], int]:
        return [spec_of(x).bytes for x in returned(function)], self.plans[function.sym_name.data].arena_bytes

    def text(self, stage: str) -> str:
        return printed(Compilation(parse_ttir(self._ttir), self._target.pipeline(self.options)).run_to(stage).module)

    def summary(self, source: Saved) -> tuple[dict[str, Any], str]:
        facts = {"kernels": len(self.kernels), "host_functions": len(self.host_functions)}
        return facts, f"{len(self.kernels):,} kernels on the device, {len(self.host_functions):,} functions on the host"


class _Replay(Executable):
    def __init__(self, artifact: _Plans, device: OffloadDevice) -> None:
        self.artifact, self._device = artifact, device
        self._bind = partial(
            Binder(artifact.entries, device, shares_memory=False).bind, run=partial(_run, artifact, device)
        )

    def __call__(self, arguments: dict[int, Array], weights: Weights) -> Sequence[Array]:
        device, main = self._device, self.artifact.entries.main
        given = self._bind(weights).buffers | {position: device.wrap(array) for position, array in arguments.items()}
        made = list(map(device.allocate, (*main.result_bytes, main.arena_bytes)))
        _run(self.artifact, device, main, [*map(given.get, range(len(self.artifact.entries.used))), *made])
        return [spec.view(device.read(buffer)) for spec, buffer in zip(self.artifact.results, made, strict=False)]


def _run(artifact: _Plans, device: OffloadDevice, entry: Entry, buffers: Sequence[Any]) -> None:
    for callee, regions, _ in artifact.plans[entry.symbol].launches:
        views = [buffers[each.buffer][each.offset : each.offset + each.bytes] for each in regions]
        if callee is None:
            device.copy(*views)
        elif callee in artifact.kernels:
            device.launch(artifact.kernels[callee], views)
        else:
            function, specs = artifact.host_functions[callee]
            results = function({n: spec.view(device.read(views[n])) for n, spec in enumerate(specs)}, {})
            for result, view in zip(results, views[len(specs) :], strict=True):
                device.copy(device.wrap(result), view)
