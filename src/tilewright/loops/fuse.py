"""The pass that fuses nests: each function becomes a list of calls of distinct kernels."""

from dataclasses import field, replace
from functools import cache
from itertools import starmap

from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp, TensorType, UnitAttr
from xdsl.ir import Operation
from xdsl.traits import SymbolTable

from tilewright.errors import OptionError
from tilewright.graph.const_eval import ConstEval
from tilewright.ir import block
from tilewright.ir.definition import decode
from tilewright.ir.functions import LAYER, functions, is_entry, is_routine, replace_function, tags_of, updates, weights
from tilewright.ir.locations import fused
from tilewright.ir.parameters import dialect as param
from tilewright.ir.parameters.assumptions import if_any
from tilewright.ir.parameters.sizes import is_symbolic
from tilewright.ir.passes import Pass, knob
from tilewright.ir.schedule import Chosen
from tilewright.ir.types import spec_of
from tilewright.loops.calls import CallWriter
from tilewright.loops.expr import LOAD, Access, Array, Expr, Storage, Window, loading, loads, rewrite
from tilewright.loops.flow_op import KERNELS, NESTS, SCHEDULED_KERNELS, FlowOp, flow_of
from tilewright.loops.group import Group, group
from tilewright.loops.inline import inline
from tilewright.loops.kernel import FusedKernel, fingerprint, kernel_function
from tilewright.loops.nest import Call, Nest, Step, contraction
from tilewright.loops.pack import copy_operands, lay_out
from tilewright.loops.plan import read_plan
from tilewright.loops.policy import LoopPolicy
from tilewright.loops.reorder import reorder
from tilewright.loops.splice import Layer, spliced

#: On a call whose result depends on a size that comes at run time.
_SIZED = "tilewright.sized"


def _windows(stages: list[Nest], alignment: int) -> list[Window]:
    """The part of each outside storage that the stages read. Kernels that differ only in where it lies are one."""
    inside = {stage.result.storage for stage in stages}
    ends: dict[Storage, list[int]] = {}
    for load in (load for stage in stages for load in loads(stage.body)):
        if (storage := load.data.array.storage) not in inside:
            ends.setdefault(storage, []).extend((0, storage.size) if load.args else load.data.offset.bounds)

    def window(storage: Storage, reached: list[int]) -> Window:
        if is_symbolic([storage.size, *reached]):
            return storage.whole
        # A load under a guard may seem to reach outside its storage.
        low, high = (min(max(end(reached), 0), storage.size - 1) for end in (min, max))
        low -= low % max(alignment // storage.dtype.bytes, 1)
        return Window(storage, low, high - low + 1)

    return list(starmap(window, ends.items()))


def _kind(stages: list[Nest]) -> str:
    if stages[-1].pinned:
        return "pack"
    return "contract" if any(map(contraction, stages)) else "reduce" if any(x.combiner for x in stages) else "map"


def _outline(group: Group, policy: LoopPolicy) -> tuple[FusedKernel, list[Window]]:
    """The group as a kernel with arguments of its own, and what a call passes for those."""
    windows = _windows(group.stages, policy.operand_alignment)
    own = {storage: (Storage(size, storage.dtype), start) for storage, start, size in windows}

    def rename(expr: Expr) -> Expr:
        if expr.op != LOAD or expr.data.array.storage not in own:
            return expr
        array, indices, start = expr.data
        storage, first = own[array.storage]
        return loading(expr, Access(Array(storage, array.shape), indices, start - first))

    stages = [replace(stage, body=rewrite(stage.body, rename)) for stage in group.stages]
    return FusedKernel([storage.flat for storage, _ in own.values()], stages, len(group.rows)), windows


def _call(group: Group, kernels: dict[object, func.FuncOp], taken: set[str], policy: LoopPolicy) -> Call:
    """``kernels`` has those that have been made so far, and ``taken`` the names of the module's own functions."""
    kernel, windows = _outline(group, policy)
    if (key := (fingerprint(kernel, exact=True), *kernel.checks)) not in kernels:
        names = (f"{_kind(group.stages)}_{len(kernels)}{'_' * count}" for count in range(len(taken) + 1))
        kernels[key] = kernel_function(kernel, next(name for name in names if name not in taken))
    location = fused(stage.location for stage in sorted(group.stages, key=lambda stage: not contraction(stage)))
    return Call(kernels[key].sym_name.data, tuple(windows), (kernel.result.storage,), location)


class Fuse(Pass):
    """Fuses nests into kernels, and packs the right operands of products."""

    name = "fuse"
    takes = NESTS
    gives = KERNELS
    policy: LoopPolicy
    #: A kernel's schedule says how wide its panels are.
    chosen: Chosen = field(default_factory=dict)
    #: Whether a nest that is not inlined may join its reader's kernel, as a stage.
    stages: bool = knob(True, False)
    #: Which right operands are packed: weights and those that many rows reuse; all of them; or only weights.
    packs: str = knob("reused", "all", "weights")

    def _panel_widths(self, group: Group) -> list[int]:
        if self.chosen and (sequence := self.chosen.get(fingerprint(kernel := _outline(group, self.policy)[0]))):
            return [stage.panel for stage in read_plan(sequence, kernel).stages]
        return [stage.panel for stage in group.stages]

    def apply(self, module: ModuleOp) -> None:
        if self.packs not in (choices := self.knobs()["packs"]):
            raise OptionError(f"packs must be one of {', '.join(choices)}, not {self.packs!r}")
        kernels, layers = dict[object, func.FuncOp](), dict[str, Layer]()
        taken = {function.sym_name.data for function in functions(module)}
        for function in filter(is_routine, functions(module)):
            if any(isinstance(each, scf.WhileOp | scf.IndexSwitchOp) for each in function.body.block.ops):
                continue
            flow, constant = flow_of(function), set(weights(function))
            fixed = {array.storage for array, arg in zip(flow.arguments, function.args, strict=True) if arg in constant}
            nests = reorder(inline(copy_operands(flow, fixed, self.policy, self.packs), fixed, self.policy))
            groups = lay_out(group(nests, fixed, self.policy, may_join=self.stages), self._panel_widths)
            steps: list[Step] = [
                _call(each, kernels, taken, self.policy) if isinstance(each, Group) else each for each in groups
            ]
            name, flow = function.sym_name.data, spliced(replace(flow, steps=steps), layers)
            if LAYER in function.attributes:
                layers[name] = Layer(decode(function.attributes[LAYER]), flow)
                function.detach()
            else:
                calls = CallWriter(flow).function(name, public=is_entry(function), tags=tags_of(function))
                replace_function(function, calls)
        module.body.block.add_ops(kernels.values())


def _is_blank(call: func.CallOp) -> bool:
    """Whether it only makes a tensor for others to update in place, such as the zeros that a scatter adds to."""

    def is_update(user: Operation, position: int) -> bool:
        callee = SymbolTable.lookup_symbol(user, user.callee) if isinstance(user, func.CallOp) else None
        return isinstance(callee, func.FuncOp) and position in updates(callee).values()

    return not call.operands and all(is_update(use.operation, use.index) for x in call.results for use in x.uses)


class KernelConstEval(ConstEval):
    """Moves the kernels that depend only on weights to functions of their own, which run once."""

    name = "const-eval"
    takes = SCHEDULED_KERNELS

    def apply(self, module: ModuleOp) -> None:
        named = {function.sym_name.data: function for function in functions(module)}

        @cache
        def is_sized(op: Operation) -> bool:
            if isinstance(op, func.CallOp):
                return any(map(is_sized, named[op.callee.string_value()].body.walk()))
            return isinstance(op, (param.Value, block.Size)) or (
                isinstance(op, FlowOp) and any(x.is_sized for x in op.flow.data.steps)
            )

        for op in module.walk() if if_any() else ():
            if isinstance(op, func.CallOp) and is_sized(op):
                op.attributes[_SIZED] = UnitAttr()
        super().apply(module)

    def may_move(self, op: Operation) -> bool:
        tensors = (result for result in op.results if isinstance(result.type, TensorType))
        return _SIZED not in op.attributes and not any(is_symbolic(spec_of(x).shape) for x in tensors)

    def computes(self, op: Operation) -> bool:
        """A blank that was kept would be copied at each call, which takes longer than filling one."""
        return isinstance(op, func.CallOp) and not _is_blank(op)
