"""The pass that packs, fuses and outlines: each entry function becomes a list of calls of distinct kernels."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from xdsl.context import Context
from xdsl.dialects import func, scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dtypes import DType
from tilewright.ir.definition import TEXT, decode
from tilewright.ir.functions import LAYER, functions, is_entry, is_routine, replace_function, tags_of, weights
from tilewright.ir.locations import fused
from tilewright.ir.schedule import Chosen
from tilewright.loops.expr import LOAD, Array, Expr, Storage, loads, rewrite
from tilewright.loops.group import Group, group
from tilewright.loops.inline import inline
from tilewright.loops.kernel import Kernel, fingerprint, write_kernel
from tilewright.loops.nest import Call, Flow, Nest, Step, Window, contraction
from tilewright.loops.pack import PanelWidth, pack
from tilewright.loops.plan import read_plan
from tilewright.loops.read import read
from tilewright.loops.splice import Layer, spliced
from tilewright.loops.write import write

#: On a module: the fingerprints that its kernels had before their schedules changed the packing.
SUPERSEDED = "tilewright.superseded"
_MOST_ROUNDS = 6


def _windows(stages: list[Nest]) -> list[Window]:
    """The part of each outside storage that the stages read. Kernels that differ only in where it lies are one."""
    inside = {stage.result.storage for stage in stages}
    spans: dict[Storage, tuple[int, int]] = {}
    for load in (load for stage in stages for load in loads(stage.body)):
        if (storage := load.data.array.storage) not in inside:
            low, high = (0, storage.size) if load.args else load.data.offset.bounds
            known = spans.get(storage, (low, high))
            spans[storage] = min(low, known[0]), max(high, known[1])
    # A load under a guard may seem to reach outside its storage.
    clamped = {storage: [min(max(end, 0), storage.size - 1) for end in ends] for storage, ends in spans.items()}
    return [Window(storage, low, high - low + 1) for storage, (low, high) in clamped.items()]


def _kind(stages: list[Nest]) -> str:
    if any(map(contraction, stages)):
        return "contract"
    return "pack" if stages[-1].pinned else "reduce" if any(stage.combiner for stage in stages) else "map"


class _Outliner:
    def __init__(self) -> None:
        self.functions: dict[Hashable, func.FuncOp] = {}
        self._stand_ins: dict[tuple[int, int, DType], Storage] = {}

    def kernel(self, group: Group) -> tuple[Kernel, list[Window]]:
        """The group on storages that stand for its arguments, and what a call passes for those."""
        windows = _windows(group.stages)
        whole = [Window(stage.result.storage, 0, stage.result.size) for stage in group.stages]
        renamed = {
            storage: (self._stand_ins.setdefault((place, size, storage.dtype), Storage(size, storage.dtype)), start)
            for place, (storage, start, size) in enumerate(windows + whole)
        }

        def rename(expr: Expr) -> Expr:
            if expr.op != LOAD:
                return expr
            storage, start = renamed[expr.data.array.storage]
            return Array(storage, ()).at_offset(expr.data.offset - start, *expr.args)

        stages = [
            replace(
                stage, result=Array(renamed[stage.result.storage][0], stage.shape), body=rewrite(stage.body, rename)
            )
            for stage in group.stages
        ]
        arguments = [Array(renamed[storage][0], (size,)) for storage, _, size in windows]
        return Kernel(arguments, stages, len(group.rows)), windows

    def call(self, group: Group) -> Call:
        kernel, windows = self.kernel(group)
        key = (
            group.rows,
            *((each.result, each.body, each.reduction, each.combiner, each.panel) for each in kernel.stages),
        )
        if key not in self.functions:
            self.functions[key] = write_kernel(kernel, f"{_kind(kernel.stages)}_{len(self.functions)}")
        location = fused(stage.location for stage in sorted(group.stages, key=lambda stage: not contraction(stage)))
        return Call(self.functions[key].sym_name.data, tuple(windows), (group.stages[-1].result.storage,), location)


@dataclass(frozen=True)
class Fuse(ModulePass):
    name = "fuse"
    panel_width: PanelWidth
    chosen: Chosen = field(default_factory=dict)

    def _groups(self, flow: Flow, fixed: set[Storage], outliner: _Outliner, seen: set[str]) -> list[Group | Call]:
        """A schedule names its kernel, which exists only after packing. So other widths take another round.

        They may regroup the kernels around a packed operand. ``seen`` gets those of the rounds before the last.
        """
        widths: dict[Storage, int] = {}
        for _ in range(_MOST_ROUNDS):
            found, names, wanted = (
                group(inline(pack(flow, fixed, self.panel_width, widths), fixed), fixed),
                [],
                dict[Storage, int](),
            )
            for each in (each for each in found if isinstance(each, Group) and self.chosen):
                names.append(fingerprint(kernel := outliner.kernel(each)[0]))
                if sequence := self.chosen.get(names[-1]):
                    for nest, plan in zip(each.stages, read_plan(sequence, kernel).stages, strict=True):
                        if nest.panel and plan.panel != self.panel_width(nest.shape[-1], nest.result.dtype):
                            wanted[nest.result.storage] = plan.panel
            if wanted == widths:
                break
            widths = wanted
            seen.update(names)
        return found

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        outliner, seen, layers = _Outliner(), set[str](), dict[str, Layer]()
        for function in filter(is_routine, functions(op)):
            if any(isinstance(each, scf.WhileOp | scf.IndexSwitchOp) for each in function.body.block.ops):
                continue
            flow = read(function)
            constant = set(weights(function))
            fixed = {array.storage for array, arg in zip(flow.arguments, function.args, strict=True) if arg in constant}
            groups = self._groups(flow, fixed, outliner, seen)
            steps: list[Step] = [outliner.call(each) if isinstance(each, Group) else each for each in groups]
            name, tags, flow = function.sym_name.data, tags_of(function), spliced(replace(flow, steps=steps), layers)
            if LAYER in function.attributes:
                layers[name] = Layer(decode(function.attributes[LAYER]), flow)
                function.detach()
            else:
                replace_function(function, write(flow, name, public=is_entry(function), tags=tags))
        op.body.block.add_ops(outliner.functions.values())
        if seen:
            op.attributes[SUPERSEDED] = TEXT.encode(" ".join(sorted(seen)))
