"""The functions of ``model.py`` that call ttnn, a line for each op."""

import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from tilewright.graph.const_eval import structure_of
from tilewright.graph.hoist import has_sparse_kernel
from tilewright.graph.to_torch.layout import INDENT, WIDTH, listing, statement
from tilewright.graph.to_torch.torch_module import Names, torch_function
from tilewright.ir import host, ttnn
from tilewright.ir.chips import Chip
from tilewright.ir.definition import TableOp, decode
from tilewright.ir.functions import functions, returned
from tilewright.ir.locations import module_path
from tilewright.targets.tenstorrent.emit.calls import call_for, layout
from tilewright.targets.tenstorrent.emit.configs import Configs, call, dtype
from tilewright.targets.tenstorrent.generic import generic
from tilewright.targets.tenstorrent.memory.lifetimes import is_view
from tilewright.targets.tenstorrent.phases import runs_of

#: Each line, with the op that it belongs to.
Lines = list[tuple[str, Operation | None]]
Terms = dict[SSAValue, str]
_SUFFIXES = {ttnn.ToDevice: "on_card", ttnn.FromDevice: "on_host", ttnn.ToLayout: "laid_out", ttnn.Typecast: "cast"}
_SUFFIXES |= {ttnn.ToMemoryConfig: "moved", ttnn.Shard: "shards", ttnn.Unshard: "whole"}
_SUFFIXES |= dict.fromkeys(ttnn.IN_PLACE, "new")


def as_tuple(items: Sequence[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def _assignment(targets: Sequence[str], value: str, op: Operation | None) -> Lines:
    is_long = len(", ".join(targets)) > WIDTH // 2
    *before, last = listing("(", targets, ") = ") if is_long else [", ".join(targets) + " = " * bool(targets)]
    return [(line, op) for line in (*(INDENT + each for each in before), *statement(1, last, value))]


def _definition(name: str, takes: Sequence[str], body: Lines, results: Sequence[str]) -> Lines:
    head, tail = listing(f"def {name}(", takes, "):"), statement(1, "return ", as_tuple(results))
    return [*((line, None) for line in head), *body, *((line, None) for line in tail)]


class Launchers:
    """The parts of ``model.py`` for its tile kernels: their C++, and a function that launches each."""

    def __init__(self, module: ModuleOp, fresh: Names) -> None:
        texts = dict.fromkeys(op.settings["program"] for op in module.walk() if isinstance(op, ttnn.GenericOp))
        #: By a kernel's text.
        self.names = {text: fresh.fresh(f"{generic(text).program['title'].lower()}_kernel") for text in texts}
        self.parts, self.reserved = list[str](), [*self.names.values()]
        if not texts:
            return
        from tilewright.kernels.metalium import launch  # it is slow to import

        self.parts += list(launch.RUNTIME.values())[: list(launch.RUNTIME).index("to_card")]
        self.reserved += launch.RUNTIME
        for text, name in self.names.items():
            threads = launch.sources(program := generic(text).program)
            constants = {kind: f"{name}_{kind}".upper() for kind in threads}
            self.parts += (f"{constants[kind]} = {launch.as_string(cpp.text)}" for kind, cpp in threads.items())
            self.parts.append(launch.function(program, name, threads, constants.__getitem__))
            self.reserved += constants.values()


class FunctionWriter:
    def __init__(
        self, module: ModuleOp, chip: Chip, reserved: Sequence[str], probed: Sequence[Operation], *, on_mesh: bool
    ) -> None:
        self._on_mesh = on_mesh
        self._functions = {function.sym_name.data: function for function in functions(module)}
        self._probed = {op: number for number, op in enumerate(probed)}
        self._constant_names, self.constants = Names(), dict[str, str]()
        self.launchers = Launchers(module, Names([*reserved, *self._functions]))
        self._reserved = [*reserved, *self.launchers.reserved]
        self._configs = Configs(self._constant, chip, self.launchers.names)

    def names(self) -> Names:
        return Names([*self._reserved, *self._functions])

    def _constant(self, stem: str, value: str) -> str:
        if value not in self.constants:
            self.constants[value] = self._constant_names.fresh(stem)
        return self.constants[value]

    def _label(self, value: SSAValue, terms: Terms, with_path: bool) -> str:
        """A name for a value, such as ``layers3_mlp_gelu``: its module's path from the layer on, then its op."""
        op: Any = value.owner
        if type(op) in _SUFFIXES and terms[op.operands[0]].isidentifier():
            return f"{terms[op.operands[0]]}_{_SUFFIXES[type(op)]}"
        if isinstance(op, func.CallOp):
            op = returned(self._functions[op.callee.string_value()])[op.results.index(value)].owner
        path = re.sub(r"^.*?(\w+)\.(\d+)(?=\.|$)", r"\1\2", module_path(op.location), count=1).lower() * with_path
        is_module = isinstance(op, ttnn.Linear | ttnn.Conv2d | ttnn.LayerNorm | ttnn.RMSNorm | ttnn.Embedding)
        return path if path and is_module else f"{path}_{op.name.partition('.')[2].replace('scaled_dot_product_', '')}"

    def _call(self, op: Operation, terms: Terms, slot: int | None) -> str:
        """With a slot, what the op puts on the card is a trace's input."""
        if isinstance(op, func.CallOp):
            callee, operands = op.callee.string_value(), [terms[value] for value in op.operands]
            return call("once_a_shard", callee, *operands) if self._on_mesh and operands else call(callee, *operands)
        assert isinstance(op, TableOp)
        if slot is not None and isinstance(op, ttnn.ToDevice) and (held := ttnn.held_of(op.results[0])):
            return call("traces.upload", str(slot), terms[op.operands[0]], dtype(held.format), layout(held.layout))
        takes_one = self._on_mesh and isinstance(op, ttnn.PrepareConvWeights | ttnn.PrepareConvBias)
        spelled = "first({})" if takes_one else "{}"  # a download gives a list, even of weights that are all the same
        text = call_for(op, [None if x is None else spelled.format(terms[x]) for x in op.arguments], self._configs)
        text = text if slot is None else f"traces.keep({slot}, {text})"
        return f"probe({self._probed[op]}, {text})" if op in self._probed else text

    def _lines(
        self, ops: Sequence[Operation], terms: Terms, names: Names, with_path: bool, slots: Iterator[int] | None = None
    ) -> Lines:
        lines: Lines = []
        for op in ops:
            text = self._call(op, terms, next(slots) if slots and isinstance(op, ttnn.UPLOADS) else None)
            for result in op.results:
                terms[result] = names.fresh(self._label(result, terms, with_path)) if result.first_use else "_"
            lines += _assignment([terms[result] for result in op.results], text, op)
        return lines

    def preparation(self, function: func.FuncOp) -> Lines:
        names = self.names()
        terms: Terms = {argument: names.fresh("weight") for argument in function.args}
        takes = ["device", *terms.values()]
        body = self._lines(list(function.body.block.ops)[:-1], terms, names, False)
        return _definition(function.sym_name.data, takes, body, [terms[value] for value in returned(function)])

    def forward(self, main: func.FuncOp, terms: Terms, names: Names, takes: Sequence[str], traced: bool) -> list[Lines]:
        """Each run of ops to trace, and then the entry. ``terms`` has the Python for its arguments."""
        ops, definitions, body = list(main.body.block.ops)[:-1], list[Lines](), Lines()
        slots = iter(range(len(ops))) if traced else None
        for is_trace, run in runs_of(ops) if traced else [(False, ops)]:
            if not is_trace:
                body += self._lines(run, terms, names, True, slots)
                continue
            name, inside = names.fresh(f"trace_{len(definitions)}"), set(run)
            outside = (value.owner for op in run for value in op.operands if value.owner not in inside)
            assert not any(isinstance(op, Operation) and is_view(op) for op in outside), "a trace is given a view"
            given = dict.fromkeys(terms[value] for op in run for value in op.operands if value in terms)
            arguments = ["device", "prepared", *filter(str.isidentifier, given)]
            lines = self._lines(run, terms, names, True)
            results = (result for op in run for result in op.results)
            made = [terms[each] for each in results if any(use.operation not in inside for use in each.uses)]
            definitions.append(_definition(name, arguments, lines, made))
            targets = [as_tuple(made)] if len(made) == 1 else made
            body += _assignment(targets, call("traces.run", name, *arguments), None)
        given_back, seen = [], set[SSAValue]()
        for value in returned(main):  # a result shares memory with nothing else
            is_shared = value in seen or not isinstance(value.owner, ttnn.FromDevice)
            term = f"first({terms[value]})" if self._on_mesh and not ttnn.held_of(value) else terms[value]
            given_back.append(term + ".clone()" * (is_shared and not ttnn.held_of(value)))
            seen.add(value)
        arguments = ["device", "prepared", *["traces"] * traced, *takes]
        return [*definitions, _definition("forward", arguments, body, given_back)]

    def fingerprint(self, function: func.FuncOp) -> Hashable:
        return structure_of(function, lambda callee: self.fingerprint(self._functions[callee]))

    def host_function(self, function: func.FuncOp) -> str:
        reasons: dict[str, dict[str, None]] = {}
        for op in function.body.block.ops:
            if host.REASON in op.attributes:
                reasons.setdefault(decode(op.attributes[host.REASON]), {})[op.name.partition(".")[2]] = None
        notes = [f"{', '.join(ops)}: {reason}." for reason, ops in reasons.items()]
        if has_sparse_kernel(function):
            return f'def {function.sym_name.data}(*_):\n{INDENT}raise NotImplementedError("Tilewright compiles this")'
        return torch_function(function.clone(), self.names(), notes)
