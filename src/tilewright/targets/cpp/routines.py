"""Writes a module's kernels and the routines that call them, with names from the model."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.dialects import cf, func, memref
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from tilewright.dtypes import Size
from tilewright.ir.definition import decode
from tilewright.ir.functions import MAIN, NAME, is_routine, tags_of
from tilewright.ir.locations import first_path, main_path
from tilewright.ir.types import spec_of
from tilewright.loops.arena import aligned
from tilewright.loops.kernel import EXTENTS
from tilewright.loops.scopes import remove_unused
from tilewright.runtime.places import without_folders
from tilewright.targets.cpp.kernels import (
    KernelWriter,
    Shared,
    TeamStatements,
    definition,
    element_of,
    roots_of,
    written_by,
)
from tilewright.targets.cpp.names import Names, comment, word
from tilewright.targets.cpp.spellings import Text, call, negation
from tilewright.targets.cpp.views import reached_from
from tilewright.targets.cpu.image import Image

_UNNAMED = "\0"
_KINDS = {"contract": "product", "reduce": "reduction", "map": "elementwise"}


class Buffer(NamedTuple):
    """A pointer that the caller of ``forward`` passes."""

    name: str
    element: str
    is_written: bool = True

    @property
    def type(self) -> str:
        return f"{'const ' * (not self.is_written)}{self.element}*"


@dataclass
class Field:
    """A weight, as the kernels read it."""

    buffer: Buffer
    byte_count: Size
    #: For each main function that has it, its position among the arguments; or for a constant, its values.
    positions: dict[int, int]
    constant: bytes | None = None


class _Callee(NamedTuple):
    name: str
    elements: Sequence[str]
    written: set[int]
    may_fail: bool
    takes_tensors: bool


def _common_words(paths: Sequence[str]) -> list[str]:
    """Those that all the paths have, but for the numbers of layers."""
    first, *others = (path.split(".") for path in paths)
    return [each for each in first if not each.isdigit() and all(each in other for other in others)]


class _RoutineWriter(TeamStatements):
    """Its buffers are bytes. Each call's results get a variable, which stands for that memory until the next write."""

    def __init__(self, owner: "Routines") -> None:
        super().__init__(owner.shared, owner.shared.names.taken)
        self._owner = owner
        #: The element type of each pointer that has a name.
        self.elements: dict[SSAValue, str] = {}

    def _typed(self, buffer: Any, element: str) -> Text:
        if self.elements.get(buffer) == element:
            return self[buffer]
        if buffer in self.elements:
            return call(f"at<{element}>", self[buffer])
        source, offset = buffer.owner.source, self[buffer.owner.byte_shift]
        return self._typed(source, element) if offset.text == "0" else call(f"at<{element}>", self[source], offset)

    def memref_view(self, op: Any) -> None:
        """It is written where it is used."""

    def memref_get_global(self, op: Any) -> None:
        self.bind(op.memref, self._owner.constant(op), "tensors.")

    def bind(self, value: SSAValue, buffer: Buffer, prefix: str = "") -> None:
        self.texts[value], self.elements[value] = Text(prefix + buffer.name), buffer.element

    def omp_parallel(self, op: Any) -> None:
        with self.braces("in_parallel(team, [&]", "});"):
            self.ops(op.region.block.ops)

    def omp_single(self, op: Any) -> None:
        """A copy, which is quicker when all the threads help."""
        self.ops(op.region.block.ops)

    def omp_barrier(self, _: Any) -> None:
        self.add("team.barrier();")

    def memref_copy(self, op: Any) -> None:
        source, target = (self._typed(x, self.elements.get(x) or self.elements[x.owner.source]) for x in op.operands)
        self.add(f"copy(team, {target}, {source}, {self.size(spec_of(op.operands[1]).bytes)});")

    def memref_load(self, op: Any) -> None:
        self.define(op.res, call("fetch", "team", self._typed(op.memref, element_of(op.memref))), "value", reads=True)

    def cf_assert(self, op: Any) -> None:
        self.add(f"if ({negation(self[op.arg])}) return team.fail({self.shared.status(op)});")

    def func_call(self, op: func.CallOp) -> None:
        callee, path = self._owner.callees[op.callee.string_value()], first_path(op.location)
        if not path and (place := without_folders(f" {main_path(op.location)}").strip()):
            self.add(comment(place))
        for position in sorted(callee.written) if not callee.takes_tensors else ():
            buffer: Any = op.operands[position]
            if isinstance(buffer.owner, memref.ViewOp) and self[buffer.owner.source].text == "arena":
                self.elements.pop(buffer, None)
                name = self.names.fresh(word(path, "layer") if path else f"{callee.name}_result")
                element = callee.elements[position]
                self.add(f"{element}* const {name} = at<{element}>(arena, {self[buffer.owner.byte_shift]});")
                self.bind(buffer, Buffer(name, element))
        passed = map(self._typed, op.operands, callee.elements)
        self.add(f"{call(callee.name, 'team', *['tensors'] * callee.takes_tensors, *passed)};")
        if callee.may_fail:
            self.add("if (team.has_failed()) return;")


class Routines:
    """The functions of one source file. Its main functions share any kernels and weights that they have in common."""

    def __init__(self, shared: Shared) -> None:
        self.shared = shared
        self.fields: dict[Hashable, Field] = {}
        self.kernels: list[str] = []
        self.routines: list[str] = []
        self._field_names, self._by_text, self._mains = Names(), dict[str, str](), 0
        self.callees: dict[str, _Callee] = {}
        self._globals: dict[str, Any] = {}

    def _field(self, key: Hashable, wanted: Buffer, count: Size, constant: bytes | None = None) -> Field:
        if key not in self.fields:
            self.fields[key] = Field(wanted._replace(name=self._field_names.fresh(wanted.name)), count, {}, constant)
        return self.fields[key]

    def constant(self, op: Any) -> Buffer:
        data = self._globals[op.name_.string_value()].initial_value.data.data
        return self._field(data, Buffer("constant", _viewed_as(op.memref), False), len(data), data).buffer

    def _weights(
        self, main: func.FuncOp, image: Image, given: dict[int, Buffer], state: dict[int, str]
    ) -> dict[int, Buffer]:
        names = [decode(tag[NAME]) if NAME in tag else "" for tag in tags_of(main)]
        keys: dict[int, Any] = {n: (n, names[n]) for n in range(len(image.used)) if image.used[n] or n in state}
        for entry, sources, targets in image.preparations:
            keys |= {
                n: ((entry.digest, *sources, result), f"{names[sources[0]] if sources else ''}_prepared")
                for n, result in targets
                if n in keys
            }
        found = {}
        for position, (key, name) in ((n, each) for n, each in keys.items() if n not in given):
            wanted = Buffer(
                word(name, "weight"), state.get(position) or _viewed_as(main.args[position]), position in state
            )
            field = self._field(key, wanted, spec_of(main.args[position]).bytes)
            field.positions[self._mains], found[position] = position, field.buffer
        return found

    def _argument_words(
        self, function: func.FuncOp, calls: Sequence[Any], weights: dict[SSAValue, str], written: set[int]
    ) -> list[str]:
        words = []
        for position in range(len(function.args)):
            names = [weights.get(next(iter(roots_of(op.operands[position]))), "") for op in calls]
            ends = {re.sub(r"(_prepared)?(_\d+)?$", "", name).rpartition("_")[2] for name in names}
            own = word(ends.pop(), "weight") if len(ends) == 1 and all(names) else "weight" if all(names) else "input"
            words.append("result" if position in written else own)
        return words

    def _kernel(
        self, function: func.FuncOp, calls: Sequence[Any], weights: dict[SSAValue, str], written: set[int]
    ) -> str:
        remove_unused(function.body.block)
        words = self._argument_words(function, calls, weights, written)
        text = KernelWriter(function, self.shared, words, written).text(_UNNAMED)
        if text not in self._by_text:
            kind = _KINDS.get(kind := re.sub(r"(_[0-9a-f]{12,}|_\d*)+$", "", function.sym_name.data), kind)
            paths = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?=\.)", "*", first_path(op.location)) for op in calls))
            name = self._by_text[text] = self.shared.names.fresh(
                word("_".join([*_common_words(paths)[-2:], kind]), "kernel")
            )
            extents = decode(function.attributes[EXTENTS]) if EXTENTS in function.attributes else ""
            notes = [f"Sizes: {extents}"] * bool(extents) + [f"For the layer {path}" for path in paths if path][:4]
            self.kernels.append("\n".join([*map(comment, notes), text.replace(_UNNAMED, name)]))
        return self._by_text[text]

    def add(self, module: ModuleOp, image: Image, name: str, given: dict[int, Buffer], state: dict[int, str]) -> None:
        """Its main function takes the ``given`` buffers, and finds its other arguments among the tensors.

        ``state`` has the element type of each of those that it writes.
        """
        reached = reached_from(module)
        self._globals = {op.sym_name.data: op for op in module.ops if isinstance(op, memref.GlobalOp)}
        calls = [op for each in reached if is_routine(each) for op in each.walk() if isinstance(op, func.CallOp)]
        fields, self.callees = self._weights(main := reached[-1], image, given, state), {}
        weights: dict[SSAValue, str] = {main.args[position]: each.name for position, each in fields.items()}
        for function in reached:
            own, written = function.sym_name.data, written_by(function, lambda callee: self.callees[callee].written)
            may_fail = any(
                isinstance(op, cf.AssertOp)
                or (isinstance(op, func.CallOp) and self.callees[op.callee.string_value()].may_fail)
                for op in function.walk()
            )
            if not is_routine(function):
                spelled = self._kernel(
                    function, [op for op in calls if op.callee.string_value() == own], weights, written
                )
                self.callees[own] = _Callee(spelled, list(map(element_of, function.args)), written, may_fail, False)
                continue
            spelled = name if own == MAIN else self.shared.names.fresh(word(re.sub(r"_[0-9a-f]{12,}", "", own), "part"))
            buffers = (
                given
                if own == MAIN
                else {x.index: Buffer(f"buffer_{x.index}", "char", x.index in written) for x in function.args[:-1]}
            )
            buffers, body = buffers | {len(function.args) - 1: Buffer("arena", "char")}, _RoutineWriter(self)
            for position, buffer in buffers.items():
                body.names.taken.add(buffer.name)
                body.bind(function.args[position], buffer)
            for position, buffer in fields.items() if own == MAIN else ():
                body.bind(function.args[position], buffer, "tensors.")
            body.ops(function.body.ops)
            parameters = [("const Tensors&", "tensors"), *((each.type, each.name) for each in buffers.values())]
            self.routines.append(definition(spelled, parameters, body))
            self.callees[own] = _Callee(spelled, ["char"] * len(function.args), written, may_fail, True)
        self._mains += 1

    def offsets(self, first: int) -> list[int]:
        """Of each field in the file of weights, and then of the file's end."""
        offsets = [first]
        for field in self.fields.values():
            offsets.append(offsets[-1] + aligned(field.byte_count))
        return offsets

    def tensors(self, first: int) -> str:
        fields = (
            f"    {each.type} {each.name} = at<{each.element}>(memory, {offset});"
            for (each, offset) in zip((x.buffer for x in self.fields.values()), self.offsets(first), strict=False)
        )
        head = "// The weights, laid out as the kernels read them.\nstruct Tensors {\n    char* memory;"
        return "\n".join([head, *fields, "};\n"])


def _viewed_as(buffer: Any) -> str:
    views = (use.operation for use in buffer.uses if isinstance(use.operation, memref.ViewOp))
    return next((element_of(each.result) for each in views), "char")
