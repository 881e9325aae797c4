"""Writes ops as MLIR, and checks what they compute against torch."""

from typing import Any, NamedTuple

import torch
from oracle import run_emitted

import tilewright as tw
from tilewright.cli.modules import import_parts
from tilewright.frontends.mlir.program import parts_of
from tilewright.options import Options
from tilewright.runtime.arrays import as_numpy, as_torch

_RANDOM = torch.Generator().manual_seed(0)
_ELEMENTS = {"float": "f", "bfloat": "bf", "int": "i", "uint": "ui"}


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_RANDOM).to(dtype)


def randint(low, high, *shape, dtype=torch.int32):
    return torch.randint(low, high, shape, generator=_RANDOM).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


class Raw(str):
    """An attribute as it stands in the file."""


class Case(NamedTuple):
    op: str
    #: From the operands to the results, in torch.
    oracle: Any
    #: None stands for an optional operand that is absent.
    operands: tuple
    attributes: dict


def case(op, oracle, /, *operands, **attributes):
    return Case(op, oracle, operands, attributes)


def quantized(integers, parameters):
    """Has the tensor's type written as ``!quant.uniform<parameters>``."""
    integers = integers.clone()
    integers.element = f"!quant.uniform<{parameters}>"
    return integers


def type_of(x):
    name = str(x.dtype).removeprefix("torch.")
    kind = name.rstrip("0123456789")
    element = getattr(x, "element", None) or ("i1" if kind == "bool" else name.replace(kind, _ELEMENTS[kind]))
    return f"tensor<{''.join(f'{size}x' for size in x.shape)}{element}>"


def _attribute(value):
    if isinstance(value, str):
        return value if isinstance(value, Raw) else f'"{value}"'
    if isinstance(value, tuple):
        return f"array<i32{': ' * bool(value)}{', '.join(map(str, value))}>"
    if isinstance(value, list):
        return f"[{', '.join(map(_attribute, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value} : i32" if isinstance(value, int) else f"{value:.9e} : f32"


def op_text(op, operands, results, attributes):
    """``operands`` and ``results`` list pairs of a name and a tensor."""
    if any(x is None for _, x in operands):
        attributes = attributes | {"operandSegmentSizes": tuple(int(x is not None) for _, x in operands)}
    operands = [(name, x) for name, x in operands if x is not None]
    names, types = (", ".join(name for name, _ in side) for side in (results, operands)), (operands, results)
    left, right = names
    settings = ", ".join(f"{key} = {_attribute(value)}" for key, value in attributes.items())
    signature = " -> ".join(f"({', '.join(type_of(x) for _, x in side)})" for side in types)
    return f'{left}{" = " * bool(left)}"ttir.{op}"({right}) <{{{settings}}}> : {signature}'


def function_text(arguments, lines, results):
    listed = ", ".join(f"{name}: {type_of(x)}" for name, x in arguments)
    names, types = ", ".join(name for name, _ in results), ", ".join(type_of(x) for _, x in results)
    return "\n".join(
        [f"func.func @main({listed}) -> ({types}) {{", *lines, f"return {names}{' : ' * bool(names)}{types}", "}"]
    )


def _listed(results):
    return [] if results is None else [results] if isinstance(results, torch.Tensor) else list(results)


def program_of(cases, destinations=None):
    """One function of all the cases: its text, its inputs, and each case with what torch gives for each result."""
    arguments, lines, results, expected = [], [], [], []
    for number, each in enumerate(cases):
        operands = [(f"%x{number}_{n}", x) for n, x in enumerate(each.operands)]
        given = [(f"%y{number}_{n}", y) for n, y in enumerate(_listed(each.oracle(*each.operands)))]
        arguments += [(name, x) for name, x in operands if x is not None]
        for name, y in given if destinations else ():
            lines.append(f"{name}_out = {destinations}() : {type_of(y)}")
            operands.append((f"{name}_out", y))
        lines.append(op_text(each.op, operands, given, each.attributes))
        results += given
        expected += [(each, y) for _, y in given]
    return function_text(arguments, lines, results), [x for _, x in arguments], expected


def both_ways(program, inputs):
    """The results and then the inputs, after a native call and after one of the torch form."""
    for run in (lambda arrays: program(*arrays), lambda arrays: run_emitted(program.ir("torch"), arrays)):
        arrays = [as_numpy(x.detach().clone(memory_format=torch.contiguous_format)) for x in inputs]
        results = run(arrays)
        results = results if isinstance(results, tuple | list) else [results]
        yield [as_torch(each) for each in results], [as_torch(each) for each in arrays]


def assert_close(actual, expected, label=""):
    tolerance = {"rtol": 1e-4, "atol": 2e-5} if expected.dtype is torch.float32 else {}
    torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda text: f"{label}\n{text}", **tolerance)


def assert_cases(cases, destinations=None):
    text, inputs, expected = program_of(cases, destinations)
    program = tw.compile(text)
    for way, (results, _) in zip(("native", "torch form"), both_ways(program, inputs), strict=True):
        for actual, (each, wanted) in zip(results, expected, strict=True):
            operands = [x is not None and type_of(x) for x in each.operands]
            assert_close(actual, wanted, f"{way}: {each.op} {operands} {each.attributes}")
    assert not import_parts(parts_of(program.ir("ttir"), "printed"), Options())[1]
