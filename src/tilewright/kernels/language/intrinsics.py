"""The functions of the language: one for each row of `metalium_calls`."""

import difflib
import inspect
from dataclasses import dataclass
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any, NoReturn

from xdsl.ir import SSAValue

from tilewright.errors import KernelError
from tilewright.ir import ttkernel
from tilewright.ir.metalium_calls import CALLS
from tilewright.kernels.declarations import CircularBuffer, Tensor
from tilewright.kernels.language.builder import KernelBuilder, describe

_OBJECTS = {"cb": (CircularBuffer, "a circular buffer"), "tensor": (Tensor, "a tensor")}


@dataclass(frozen=True)
class OneThread:
    """``with`` one of these, code in a compute kernel runs on that thread alone."""

    name: str


class Intrinsic:
    def __init__(self, op: type[ttkernel.Op]) -> None:
        self._op, self.__name__, self.__doc__ = op, op.word(), op.SUMMARY
        either, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(name, either, default=None if count else required) for name, _, count in op.PARAMETERS]
        )

    def __repr__(self) -> str:
        return f"{self.__name__}{self.__signature__}"

    def __call__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        hint = "  hint: call it from a function that is marked @reader, @compute, @writer, @single or @inline"
        raise KernelError(f"{self.__name__} runs on a core, not in Python\n{hint}")


INTRINSICS = {name: Intrinsic(op) for name, op in CALLS.items()}
NAMESPACE = SimpleNamespace(**INTRINSICS)


def suggestion(name: str) -> str:
    return "".join(f"; did you mean {each}?" for each in difflib.get_close_matches(name, INTRINSICS, 1))


def _argument(b: KernelBuilder, parameter: ttkernel.Parameter, given: Any, what: str) -> Any:
    kind = parameter.kind
    if given is None and parameter.arity:
        return None
    if kind == "int":
        return b.integer(given, what, as_bits=parameter.name == "value")
    if kind in _OBJECTS:
        if not isinstance(given, _OBJECTS[kind][0]):
            raise b.error(f"{what} must be {_OBJECTS[kind][1]}, not {describe(given)}")
        return b.declare(given)
    if kind == "noc_addr":
        if not isinstance(given, SSAValue) or given.type != ttkernel.TYPES[kind]:
            raise b.error(f"{what} must be a NoC address", "get_noc_addr and get_page_noc_addr make one")
        return given
    value = b.known(given, what)
    if parameter.choices and not (isinstance(value, str) and value in parameter.choices):
        raise b.error(f"{what} must be one of {', '.join(map(repr, parameter.choices))}, not {value!r}")
    if kind == "const" and not (isinstance(value, Integral) and 0 <= int(value) < 2**31):
        raise b.error(f"{what} must be a whole number, not {value!r}")
    if kind == "float" and not isinstance(value, Real):
        raise b.error(f"{what} must be a number, not {describe(value)}")
    return b.python(float, value) if kind == "float" else value


def call(
    b: KernelBuilder, function: Intrinsic, kind: str, arguments: list[Any], keywords: dict[str, Any]
) -> SSAValue | None:
    """``kind`` is that of the thread that makes the call."""
    op = function._op
    try:
        bound = function.__signature__.bind(*arguments, **keywords)
    except TypeError as error:
        raise b.error(f"{function.__name__}: {error}", f"write {function!r}") from None
    bound.apply_defaults()
    if kind != ttkernel.SINGLE and not {*op.THREADS} & {*(ttkernel.TRISCS if kind == ttkernel.COMPUTE else [kind])}:
        raise b.error(f"the {kind} thread cannot call {op.word()}", f"move it to: {', '.join(op.THREADS)}")
    given = zip(op.PARAMETERS, bound.args, strict=True)
    made = b.add(op.make(*(_argument(b, each, x, f"{op.word()}'s argument {each.name}") for each, x in given)))
    return made.results[0] if made.results else None
