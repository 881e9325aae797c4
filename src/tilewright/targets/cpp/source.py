"""Puts a program's C++ files together: with the interface that a user calls, or with the one that Python does."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp

from tilewright.dtypes import BOOL, F32, F64, Spec
from tilewright.ir.parameters.assumptions import assuming, in_force
from tilewright.ir.parameters.dialect import assumptions_of
from tilewright.loops.arena import ALIGNMENT, aligned
from tilewright.options import MOST_THREADS
from tilewright.runtime.places import without_folders
from tilewright.runtime.signature import Signature, seed_name
from tilewright.runtime.status import Status
from tilewright.runtime.structure import tensor_paths
from tilewright.targets.cpp.flavour import Flavour
from tilewright.targets.cpp.functions import functions_text
from tilewright.targets.cpp.kernels import Shared
from tilewright.targets.cpp.names import Names, comment, template, word
from tilewright.targets.cpp.routines import Buffer, Routines
from tilewright.targets.cpp.statements import INDENT, wrap_line
from tilewright.targets.cpu.header_sizes import SizesInC, memory_of, specs_of
from tilewright.targets.cpu.image import Image
from tilewright.targets.cpu.standalone import quoted, wire_results

#: A file of weights starts with a stamp. Then comes the checksum of all from the first tensor on.
MAGIC, CHECKSUM_OFFSET, FIRST_OFFSET = "tilewright c++ weights ", 56, 64
_MAINS = "forward", "forward_direct"
_INCLUDES = "#include <atomic>\n#include <cstdio>\n#include <new>\n\n#ifdef __linux__\n#include <sys/mman.h>\n#endif\n"


class Variant(NamedTuple):
    """A program at its last stage. A second has direct sums, for where Winograd's method is not accurate."""

    module: ModuleOp
    image: Image


def _element(spec: Spec, prefix: str = "") -> str:
    """C++17 has no type for a half, so it is passed as its bits."""
    dtype = spec.dtype
    plain = {F32: "float", F64: "double", BOOL: "bool"}.get(dtype)
    return plain or f"{prefix}{'u' * (dtype.kind != 'signed')}int{dtype.bits}_t"


@dataclass(frozen=True)
class _SizesInCpp(SizesInC):
    fields: Mapping[str, str]

    @property
    def variables(self) -> dict[str, str]:
        return {name: f"sizes.{field}" for name, field in self.fields.items()}


class Source:
    def __init__(self, name: str, flavour: Flavour, signature: Signature, variants: Sequence[Variant]) -> None:
        self.name, self._flavour, self._signature, self._variants = name, flavour, signature, variants
        self._known, self._image = assumptions_of(variants[0].module).make_formal(), variants[0].image
        field_names = Names()
        self._shared = Shared({each: field_names.fresh(word(each, "size")) for each in self._known.ranges})
        self._shared.names.taken |= {name, *_MAINS}
        self.routines = Routines(self._shared)
        with assuming(self._known):
            self._taken, self._given = specs_of(self._image)
        self._inputs, self._seeds, self._results = self._buffers()
        inputs = len(signature.inputs)
        state = {n: _element(self._taken[n]) for n in signature.writes if n >= inputs}
        for main, (module, image) in zip(_MAINS, variants, strict=False):
            with assuming(assumptions_of(module).make_formal()):
                self.routines.add(module, image, main, self._parameters_of(image), state)

    @property
    def messages(self) -> list[str]:
        return self._shared.messages

    def _buffers(self) -> tuple[list[Buffer], list[Buffer], list[Buffer]]:
        signature, fresh, paths = self._signature, self._shared.names.fresh, list(tensor_paths(self._signature.results))
        inputs = [
            Buffer(fresh(word(each.name, "input")), _element(spec), position in signature.writes)
            for position, (each, spec) in enumerate(zip(signature.inputs, self._taken, strict=False))
        ]
        seeds = [Buffer(fresh(seed_name(number)), "int64_t", False) for number in range(signature.seeded)]
        words = [word(path, "output") for path in paths] + ["new_state"] * (len(self._given) - len(paths))
        return inputs, seeds, [Buffer(fresh(x), _element(spec)) for x, spec in zip(words, self._given, strict=False)]

    def _parameters_of(self, image: Image) -> dict[int, Buffer]:
        """What a main function takes, beside its tensors and its arena, by position."""
        seeds = enumerate(self._seeds, len(image.arguments) - len(self._seeds))
        return dict([*enumerate(self._inputs), *seeds, *enumerate(self._results, len(image.used))])

    def _sizes_struct(self, example: Mapping[str, int]) -> str:
        fields = (
            f"{INDENT}std::int64_t {field} = {example.get(name, self._known.ranges[name].example)};  "
            + comment(str(self._known.ranges[name]))
            for name, field in self._shared.sizes.items()
        )
        head = "// The sizes of one call. Each starts as the example's.\nstruct Sizes {"
        return "\n".join([head, *fields, "};\n\n"]) * bool(self._shared.sizes)

    def _files(self, tail: str, header: str, declarations: str = "") -> dict[str, str]:
        team = self._flavour.text("", sizes_field=f"\n{INDENT}Sizes sizes;" * bool(self._shared.sizes))
        inexact = f"// Winograd's method was not accurate.\nconstexpr int inexact = {Status.INEXACT:d};\n"
        with assuming(self._known):
            tensors = self.routines.tensors(FIRST_OFFSET)
        source = template("model.cpp.txt").substitute(
            name=self.name,
            includes=f"{header}{_INCLUDES}{self._flavour.text('includes.')}",
            declarations=declarations,
            team=team,
            kernels="\n".join([*[inexact] * self._image.may_be_inexact, *self.routines.kernels]),
            routines="\n".join([tensors, *self.routines.routines]),
            tail=tail,
        )
        simd = template("simd.hpp.txt").substitute(name=self.name, functions=functions_text(self._shared.functions))
        return {f"{self.name}.cpp": source.rstrip(), f"{self.name}_simd.hpp": simd.rstrip()} | self._cmake()

    def _cmake(self) -> dict[str, str]:
        names = {"name": self.name, "NAME": self.name.upper()}
        text = template("CMakeLists.txt").substitute(names, libraries=self._flavour.text("cmake.", **names))
        return {"CMakeLists.txt": text.rstrip()}

    def for_python(self) -> dict[str, str]:
        """``tw_call`` takes the main function's buffers, and after them the constants."""
        arena = len(self._image.used) + len(self._given)
        constants = iter(range(arena + 1, arena + 1 + len(self.routines.fields)))

        def pointer(buffer: Buffer, position: int) -> str:
            return f"static_cast<{buffer.type}>(buffers[{position}])"

        fields = [
            pointer(x.buffer, x.positions[0] if x.positions else next(constants)) for x in self.routines.fields.values()
        ]
        passed = self._parameters_of(self._image) | {arena: Buffer("arena", "char")}
        sizes = ", ".join(f"sizes[{number}]" for number in range(len(self._shared.sizes)))
        tail = template("bridge.txt").substitute(
            name=self.name,
            sizes=f", {{{sizes}}}" * bool(sizes),
            fields=", ".join(["nullptr", *fields]),
            call=f"{_MAINS[0]}(team, tensors, {', '.join(pointer(x, n) for n, x in passed.items())});",
        )
        return self._files(tail, "", self._sizes_struct({}))

    def _tensors(self) -> list[tuple[Buffer, Spec]]:
        """Those that a user passes."""
        outputs = self._results[: len(list(tensor_paths(self._signature.results)))]
        return [*zip(self._inputs, self._taken, strict=False), *zip(outputs, self._given, strict=False)]

    def _dimensions(self, in_c: SizesInC) -> tuple[str, str]:
        """The header's constants for each tensor; and where sizes vary, the functions that count its elements."""
        declared, defined = [], []
        for buffer, spec in self._tensors():
            name, shape = self._shared.names.fresh(f"{buffer.name}_size"), ", ".join(map(str, spec.shape))
            if in_c.example:
                declared.append(f"std::int64_t {name}(Sizes sizes = {{}});  {comment(str(spec))}")
                lines = "int large = 0;", f"const Index count = {in_c(spec.size)};", "return large ? -1 : count;"
                body = f"\n{INDENT}".join(lines)
                defined.append(f"\nstd::int64_t {name}([[maybe_unused]] Sizes sizes) {{\n{INDENT}{body}\n}}\n")
                continue
            shapes = [f"{self._shared.names.fresh(f'{buffer.name}_shape')}[] = {{{shape}}}"] * bool(shape)
            declared.append(f"inline constexpr std::int64_t {', '.join([f'{name} = {spec.size}', *shapes])};")
        return "\n".join(["// The elements of each array.", *declared, ""]), "".join(defined)

    def _measures(self, in_c: SizesInC, value_bytes: int, scratch_bytes: int) -> Iterator[str]:
        totals = f"const Index value_bytes = {in_c(value_bytes)}, scratch_bytes = {in_c(scratch_bytes)};"
        if not in_c.example:
            yield totals
            return
        yield "int large = 0;"
        for name, each in in_c.variables.items():
            span, message = in_force().ranges[name], quoted(f"{name} must be {in_force().ranges[name]}")
            yield f"if ({each} < {span.least} || {each} > {span.most}) return {{{message}}};"
        for holds in in_c.conditions([each.image for each in self._variants]):
            yield f"if (!{in_c(holds)}) return {{{quoted(f'this code serves only sizes for which {holds.text}')}}};"
        counts = dict.fromkeys(spec.bytes for spec in (*self._taken, *self._given))
        yield from (f"static_cast<void>({in_c(count)});" for count in counts if not isinstance(count, int))
        yield from (
            totals,
            'if (large || scratch_bytes > Index{1} << 40) return {"no memory could hold arrays of these sizes"};',
        )

    def _calls(self, arguments: Sequence[str]) -> Iterator[str]:
        first, second = (f"{main}(team, tensors, {', '.join(arguments)});" for main in _MAINS)
        yield first
        if len(self._variants) > 1:
            yield from ("if (status == inexact) {", f"{INDENT}status = 0;", INDENT + second, "}")

    def for_users(self, example: Mapping[str, int]) -> tuple[dict[str, str], str]:
        """With the stamp that starts its file of weights. ``example`` has the values of any parameters."""
        with assuming(self._known):
            return self._for_users(_SizesInCpp("size", example, self._shared.sizes))

    def _for_users(self, in_c: SizesInC) -> tuple[dict[str, str], str]:
        signature, tensors, is_sized = self._signature, self._tensors(), bool(in_c.example)
        places = {x.positions[0]: f"tensors.{x.buffer.name}" for x in self.routines.fields.values() if 0 in x.positions}
        places |= {position: each.name for position, each in enumerate(self._inputs)}
        outputs = [buffer.name for buffer, _ in tensors[len(self._inputs) :]]
        results, copies, used = wire_results(
            self._image, signature, places, outputs, lambda n, at: f"at<{self._results[n].element}>(values, {in_c(at)})"
        )
        arena_bytes, scratch_bytes = memory_of([each.image for each in self._variants])
        arguments = [
            *(x.name for x in self._inputs),
            *(f"&{x.name}" for x in self._seeds),
            *results,
            f"values + {in_c(used)}",
        ]
        has_state = any(each.buffer.is_written for each in self.routines.fields.values())
        parameters = [
            f"{'const ' * (not has_state)}Weights& weights, void* workspace, std::size_t workspace_size",
            *(f"{x._replace(element=_element(spec, 'std::')).type} {x.name}" for x, spec in tensors),
            *(f"std::int64_t {each.name}" for each in self._seeds),
        ]
        declared, (dimensions, counters) = f",\n{INDENT}".join(parameters), self._dimensions(in_c)
        code = "".join([*self.routines.kernels, *self.routines.routines, self.routines.tensors(FIRST_OFFSET)])
        layout = "".join(line for line in code.splitlines() if not line.lstrip().startswith("//"))
        stamp = MAGIC + hashlib.sha256(layout.encode()).hexdigest()[:16]
        missing = " || ".join(f"!{x.name}" for x, spec in tensors if not isinstance(spec.size, int) or spec.size)

        def lines(texts: Sequence[str] | Iterator[str]) -> str:
            return "".join(f"{wrap_line(each, INDENT)}\n" for each in texts)

        tail = template("interface.txt").substitute(
            name=self.name,
            stamp=stamp,
            checksum_offset=CHECKSUM_OFFSET,
            first_offset=FIRST_OFFSET,
            file_bytes=self.routines.offsets(FIRST_OFFSET)[-1],
            most_threads=MOST_THREADS,
            alignment=ALIGNMENT,
            arithmetic=in_c.arithmetic.replace("static inline", "[[maybe_unused]]"),
            sizes_parameter=", Sizes sizes" * is_sized,
            sizes_argument=", sizes" * is_sized,
            measures=lines(self._measures(in_c, used + aligned(arena_bytes), scratch_bytes)).rstrip(),
            messages="".join(
                f"{INDENT}case {n}: return {quoted(without_folders(x))};\n" for n, x in enumerate(self.messages, 1)
            ),
            declared=declared,
            pointers=lines([f'if ({missing}) return Status("an array is a null pointer");'] * bool(missing))
            + lines(["[[maybe_unused]] int large = 0;"] * is_sized),
            calls=lines(self._calls(arguments)).rstrip(),
            copies=lines([f"copy(team.alone(), {to}, {source}, {in_c(count)});" for to, source, count in copies]),
            counters=counters,
        )
        header = template("model.hpp.txt").substitute(
            name=self.name,
            needs=" but RAJA" * (self._flavour.name == "raja"),
            usage=", ".join([*(buffer.name for buffer, _ in tensors), *(each.name for each in self._seeds)]),
            dimensions=self._sizes_struct(in_c.example) + dimensions,
            sharing="They hold the model's state too, which a call changes. So calls that run at once need their own."
            if has_state
            else "Any number of calls may share them.",
            sizes_default=", Sizes sizes = {}" * is_sized,
            declared=declared,
        )
        return self._files(tail, f'#include "{self.name}.hpp"\n\n') | {f"{self.name}.hpp": header.rstrip()}, stamp
