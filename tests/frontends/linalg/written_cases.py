"""The functions of programs.mlir, as cases."""

import re
from pathlib import Path

from frontends.linalg.functions import Function, Value, is_float, spec

_FUNCTION = re.compile(
    r"^func\.func @(\w+)\((.*?)\) -> [^\n]*\n(.*?)^  return (.*?) : (.*?)\n}", re.MULTILINE | re.DOTALL
)


def programs(_):
    for name, arguments, body, results, types in _FUNCTION.findall(
        Path(__file__).with_name("programs.mlir").read_text()
    ):
        f = Function(name, ulps=8 * name.startswith("rounded"))
        for argument, type in re.findall(r"(%\w+): ([^,]+)", arguments):
            shape, element = spec(type)
            f.argument(
                type, None if is_float(element) or element == "i1" else f.random.integers(3, size=shape), argument
            )
        f.lines, f.results = [body], list(map(Value, results.split(", "), types.split(", ")))
        yield f


FAMILIES = {"programs": (programs, None)}
