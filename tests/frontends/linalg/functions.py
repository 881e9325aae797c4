"""Writes a function of MLIR text line by line, along with values for its arguments."""

import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np

DTYPES = {f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)}
DTYPES |= {f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)}
DTYPES |= {"bf16": np.dtype(ml_dtypes.bfloat16), "i1": np.dtype(bool), "index": np.dtype("int64")}


def is_float(element):
    return "f" in element


def tensor(shape, element):
    return f"tensor<{''.join(f'{size}x' for size in shape)}{element}>"


def spec(type):
    """The shape and the element type."""
    *sizes, element = type.removeprefix("tensor<").removesuffix(">").replace("index", "*").split("x")
    return tuple(size if size == "?" else int(size) for size in sizes), element.replace("*", "index")


def joined(items):
    return ", ".join(map(str, items))


class Value(NamedTuple):
    name: str
    type: str

    def __str__(self):
        return self.name

    @property
    def shape(self):
        return spec(self.type)[0]

    @property
    def element(self):
        return spec(self.type)[1]


def typed(values):
    return f"{joined(values)} : {joined(value.type for value in values)}"


class Function:
    """Its results must equal upstream's bit for bit, unless ``ulps`` allows some rounding."""

    def __init__(self, name, ulps=0, signed_zeros=False):
        self.name, self.ulps, self.signed_zeros = name, ulps, signed_zeros
        self.random = np.random.default_rng(zlib.crc32(name.encode()))
        self.arguments, self.inputs, self.lines, self.results, self.callees = [], [], [], [], ""
        self._count = 0

    def fresh(self, type):
        self._count += 1
        return Value(f"%v{self._count}", type)

    def argument(self, type, values=None, name=None):
        """By default it holds small whole numbers, whose sums are exact in any order."""
        shape, element = spec(type)
        if values is None:
            values = self.random.integers(*((0, 2) if element == "i1" else (-4, 5)), shape)
        with np.errstate(all="ignore"):
            self.inputs.append(np.asarray(values).astype(DTYPES[element]).reshape(shape))
        self.arguments.append(Value(name, type) if name else self.fresh(type))
        return self.arguments[-1]

    def ops(self, text, *types):
        values = [self.fresh(type) for type in types]
        self.lines.append(f"{joined(values)} = {text}" if values else text)
        return values

    def op(self, text, type):
        return self.ops(text, type)[0]

    def constant(self, value, type):
        spelled = float(value) if is_float(type) else int(value) & 1 if type == "i1" else value
        return self.op(f"arith.constant {spelled} : {type}", type)

    def generic(self, loops, ins, outs, body, iterators=None):
        """An operand is a value and its indices. ``body`` takes the scalars, and gives those to yield."""
        operands = [*ins, *outs]
        maps = joined(f"affine_map<({joined(loops)}) -> ({joined(indices)})>" for _, indices in operands)
        kept = [loop for loop in loops if all(any(loop in str(each) for each in indices) for _, indices in outs)]
        kinds = joined(iterators or ('"parallel"' if loop in kept else '"reduction"' for loop in loops))
        scalars, types = [self.fresh(value.element) for value, _ in operands], [value.type for value, _ in outs]
        results = self.ops(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
            + (f" ins({typed([value for value, _ in ins])})" if ins else "")
            + f" outs({typed([value for value, _ in outs])}) {{",
            *types,
        )
        self.lines.append(f"^bb0({joined(f'{each}: {each.type}' for each in scalars)}):")
        yielded = body(*scalars)
        self.lines += [f"linalg.yield {typed(yielded)}", f"}} -> ({joined(types)})"]
        return results

    def text(self, name="main"):
        arguments = joined(f"{each}: {each.type}" for each in self.arguments)
        head = f"func.func @{name}({arguments}) -> ({joined(each.type for each in self.results)}) {{"
        return "\n".join([head, *self.lines, f"return {typed(self.results)}", "}", self.callees])


def together(functions):
    """A module whose main function calls them all, and its inputs. One compile of it is quicker than one of each."""
    main = Function("main")
    for number, function in enumerate(functions):
        given = [main.argument(each.type, x) for each, x in zip(function.arguments, function.inputs, strict=True)]
        takes, gives = [each.type for each in given], [each.type for each in function.results]
        main.results += main.ops(
            f"call @case{number}({joined(given)}) : ({joined(takes)}) -> ({joined(gives)})", *gives
        )
        main.callees += function.text(f"case{number}")
    return main.text(), main.inputs
