"""The C header of an emitted object: it reads the weights, lays out the memory and starts the threads."""

import ctypes
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any, NamedTuple

from tilewright.dtypes import F32, F64, Spec
from tilewright.loops.arena import aligned
from tilewright.options import MOST_THREADS
from tilewright.runtime.signature import Signature, seed_name
from tilewright.runtime.status import Status
from tilewright.runtime.structure import tensor_paths
from tilewright.targets.cpu.header_sizes import SizesInC, memory_of, specs_of
from tilewright.targets.cpu.image import Image
from tilewright.targets.cpu.machine import Machine, model_name
from tilewright.targets.cpu.standalone import quoted, wire_results
from tilewright.targets.cpu.team import Team

_MEMORY = "value_bytes, scratch_bytes, sizes"
_HWCAP_SVE, _PR_SVE_GET_VL = 1 << 22, 51


class MainFunction(NamedTuple):
    """One of an object's main functions."""

    symbol: str
    image: Image
    #: The place in the weights of each of its arguments that is there.
    offsets: Mapping[int, int]


def identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")[:48]


def _element(spec: Spec) -> str:
    """C has no standard type for a half, so it is passed as its bits."""
    dtype = spec.dtype
    return {F32: "float", F64: "double"}.get(dtype) or f"{'' if dtype.kind == 'signed' else 'u'}int{dtype.bytes * 8}_t"


def _names(prefix: str, given: list[str]) -> list[str]:
    """With the prefix none is a keyword. Where any two would be alike, all are numbered."""
    names = ["_".join(filter(None, (prefix, identifier(text)))) for text in given]
    distinct = len({name.upper() for name in names}) == len(names)
    return names if distinct else [f"{name}_{number}" for number, name in enumerate(names)]


def _team() -> Iterator[str]:
    field: Any
    for name, field in Team._fields_:
        count = f"[{field._length_}]" if issubclass(field, ctypes.Array) else ""
        pointer = "void (*entry)(void **, void *)" if name == "entry" else f"void *{name}"
        yield f"    {pointer if field is ctypes.c_void_p else f'int64_t {name}{count}'};"


def _cpu_test(machine: Machine) -> str:
    if machine.sve_bytes:
        return f"(getauxval(AT_HWCAP) & {_HWCAP_SVE:#x}) && (prctl({_PR_SVE_GET_VL}) & 0xffff) == {machine.sve_bytes}"
    # Older compilers cannot ask for F16C, which every CPU with AVX2 has.
    features = [each for each in machine.enabled if machine.architecture == "x86_64" and each != "f16c"]
    return "\n          && ".join(f'__builtin_cpu_supports("{each}")' for each in features) or "1"


def _calls(name: str, variants: Sequence[MainFunction], buffers: Sequence[Sequence[str]]) -> Iterator[str]:
    """The second variant's checks are numbered after the first's."""

    def call(number: int, indent: str, target: str) -> Iterator[str]:
        listed = ", ".join(each.replace(" ", "\0") for each in buffers[number])
        listed = textwrap.fill(listed, 120, initial_indent=indent + "    ", subsequent_indent=indent + "    ")
        yield from (f"{indent}void *buffers{number}[] = {{", listed.replace("\0", " "), f"{indent}}};")
        yield f"{indent}{target} = {name}_call(model, {variants[number].symbol}, buffers{number}, {_MEMORY});"

    yield from call(0, " " * 4, "int status")
    if len(variants) > 1:
        checks = variants[0].image.checks
        yield "    /* Winograd's method gives way to direct sums. */"
        yield f"    if (status == {Status.INEXACT:d}) {{"
        yield from call(1, " " * 8, "status")
        yield from (f"        if (status) status += {len(checks)};", "    }")


def header(
    name: str,
    digest: str,
    stamp: str,
    machine: Machine,
    variants: Sequence[MainFunction],
    signature: Signature,
    weight_bytes: int,
    example: Mapping[str, int],
) -> str:
    """A second variant has direct sums, and runs where the first one's convolutions need those.

    ``example`` has the values of any parameters. Their assumptions must be in force.
    """
    images = [each.image for each in variants]
    image, in_c, (arena_bytes, scratch_bytes) = images[0], SizesInC(name, example), memory_of(images)
    taken, given = specs_of(image)
    inputs, outputs = (
        _names("in", [each.name for each in signature.inputs]),
        _names("out", list(tensor_paths(signature.results))),
    )
    tensors = dict(zip(inputs, taken, strict=False)) | dict(zip(outputs, given, strict=False))
    read_only = {each for position, each in enumerate(inputs) if position not in signature.writes}
    parameters = [
        f"{'const ' * (each in read_only)}{_element(spec)} *{each} /* {spec} */" for each, spec in tensors.items()
    ]

    seeds = [seed_name(number) for number in range(signature.seeded)]

    def arguments(variant: MainFunction) -> list[str]:
        found = {position: f"(void *){each}" for position, each in enumerate(inputs)}
        found |= {position: f"weights + {offset}u" for position, offset in variant.offsets.items()}
        found |= {position: f"&{each}" for position, each in enumerate(seeds, len(image.arguments) - len(seeds))}
        return [found.get(position, "NULL") for position in range(len(variant.image.used))]

    places = arguments(variants[0])
    results, moves, used = wire_results(image, signature, places, outputs, lambda _, at: f"workspace + {in_c(at)}")
    copies = [f"    memcpy({target}, {source}, {in_c(count)});" for target, source, count in moves]
    buffers = [[*arguments(each), *results, f"workspace + {in_c(used)}"] for each in variants]
    checks = [text for each in images for text in each.checks]
    totals = {"value_bytes": used + aligned(arena_bytes), "scratch_bytes": scratch_bytes}
    declared = "".join(f",\n    {each}" for each in (*parameters, *(f"int64_t {seed}" for seed in seeds)))
    passed = ", ".join(["model", *map(str, example.values()), *tensors, *seeds])
    head = f"static inline int {name}_run(\n    {name}_instance *model{declared}\n)"
    fixed = f"\n/* The same for the example's sizes. */\n{head} {{\n    return {name}_run_sized({passed});\n}}\n"
    counters = in_c.counters({each: spec.size for each, spec in tensors.items()})
    return Template((resources.files("tilewright.targets.cpu") / "header.txt").read_text()).substitute(
        name=name,
        NAME=name.upper(),
        digest=digest,
        stamp=stamp,
        stamp_bytes=len(stamp),
        cpu=model_name(machine),
        cpu_test=_cpu_test(machine),
        usage=", ".join([*tensors, *seeds]),
        sizes="\n".join(
            f"#define {name}_{each}_SIZE {in_c.in_example(spec.size)}".upper().replace("DEFINE", "define", 1)
            for each, spec in tensors.items()
        ),
        team="\n".join(_team()),
        messages="\n".join(f"    case {number}: return {quoted(text)};" for number, text in enumerate(checks, 1)),
        most_threads=MOST_THREADS,
        tasks=MOST_THREADS if example else max(each.tasks[each.main.symbol] for each in images),
        weight_bytes=weight_bytes,
        example_bytes=in_c.in_example(totals["value_bytes"]),
        example_scratch_bytes=in_c.in_example(scratch_bytes),
        arithmetic=in_c.arithmetic + "".join(f"{line}\n" for line in counters),
        run="run_sized" if example else "run",
        parameters="".join(f",\n    int64_t {each}" for each in in_c.variables.values()) + declared,
        measures="\n".join(in_c.measures(images, totals, [spec.bytes for spec in (*taken, *given)])),
        for_the_example=fixed * bool(example),
        entries="\n".join(f"void {each.symbol}(void **buffers, void *team);" for each in variants),
        calls="\n".join(_calls(name, variants, buffers)),
        copies="\n".join(["    (void)weights;", *copies]),
    )
