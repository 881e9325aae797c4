"""Readers of the ops that give a program its structure: calls, control flow, constants, tuples and checks."""

from typing import Any

from tilewright.dtypes import BOOL, I32
from tilewright.errors import UnsupportedError, require
from tilewright.frontends.complex_numbers import Complex
from tilewright.frontends.mlir.attributes import integer
from tilewright.frontends.mlir.literals import Literal
from tilewright.frontends.mlir.table import READERS, Source, reads, require_operands, storage_type
from tilewright.ir.control import switch, while_loop
from tilewright.ir.locations import at
from tilewright.ir.tensor import Tensor, full
from tilewright.runtime.checks import Check

# Calls that only advise a compiler, and stand for their operands.
_HINTS = ("Sharding", "annotate_device_placement", "LayoutConstraint", "tt.mark_argument")
# The tolerances of the reference interpreter: for the check ops, and for the custom calls that JAX's tests use.
_CHECK_OPS = {"eq": 0.0, "almost_eq": 1e-4, "close": 1.0}
_CHECK_CALLS = {"eq": 0.0, "almost_eq": 1e-3, "close": 3.0}


def _name(source: Source, key: str) -> str:
    require(isinstance(source.settings[key], str), f"needs a name for {key}")
    return str(source.settings[key])


@reads("func.call", "ttcore.load_cached", any_value=True)
def call(source: Source, *operands: Any) -> list[Any]:
    return source.walker.call(_name(source, "callee"), operands)


@reads("stablehlo.composite", "ttcore.composite", any_value=True)
def composite(source: Source, *operands: Any) -> list[Any]:
    return source.walker.call(_name(source, "decomposition"), operands)


def _literal(source: Source) -> Tensor | Complex:
    value = source.settings["value"]
    if not isinstance(value, Literal):
        raise ValueError("needs a dense value")
    parts = [source.walker.constant(part, value.shape) for part in value.parts(storage_type(value.type))]
    return Complex(*parts) if len(parts) == 2 else parts[0]


@reads("stablehlo.constant", "chlo.constant", "ttir.constant")
def constant(source: Source) -> Tensor | Complex:
    value = _literal(source)
    return value.to(source.dtype) if isinstance(value, Tensor) and source.name == "ttir.constant" else value


@reads("ttir.empty")
def empty(source: Source) -> Tensor:
    """Values are pure, so two of these cannot share writes, and zeros are as good as anything."""
    return full(source.shape, 0, source.dtype)


@reads("stablehlo.tuple", "ttcore.tuple", any_value=True)
def make_tuple(source: Source, *operands: Any) -> tuple[Any, ...]:
    return operands


@reads("stablehlo.get_tuple_element", "ttcore.get_tuple_element", any_value=True)
def tuple_element(source: Source, values: tuple[Any, ...]) -> Any:
    require(isinstance(values, tuple), "needs a tuple")
    require((index := integer(source, "index")) in range(len(values)), f"has no element {index}")
    return values[index]


@reads("stablehlo.optimization_barrier", any_value=True)
def unchanged(source: Source, *operands: Any) -> list[Any]:
    return list(operands)


def only_tensors(values: list[Any]) -> list[Tensor]:
    if not all(isinstance(value, Tensor) for value in values):
        raise UnsupportedError("complex values and tuples cannot pass through control flow")
    return values


@reads("stablehlo.while")
def loop(source: Source, *state: Tensor) -> list[Tensor]:
    (test, step), walker = source.op.regions, source.walker

    def condition(now: list[Tensor]) -> Tensor:
        given = only_tensors(walker.region(test, now))
        if len(given) != 1:
            raise ValueError("needs a condition that gives one bool")
        return given[0]

    return while_loop(condition, lambda now: only_tensors(walker.region(step, now)), list(state), walker.max_iterations)


@reads("stablehlo.case", "stablehlo.if")
def branch(source: Source, index: Tensor) -> list[Tensor]:
    regions = list(source.op.regions)
    if source.name == "stablehlo.if":
        require(index.dtype is BOOL, "needs a bool for its condition")
        index = (~index).to(I32)
    return switch(index, [lambda region=region: only_tensors(source.walker.region(region, [])) for region in regions])


def _check(source: Source, name: str, tolerances: dict[str, float], actual: Any, expected: Any) -> None:
    kind, settings = name.removeprefix("check.expect_").removesuffix("_const"), source.settings
    most = settings.get("tolerance", settings.get("max_ulp_difference", tolerances[kind]))
    least = settings.get("min_ulp_difference", 0)
    require(isinstance(most, int | float) and isinstance(least, int | float), "needs a number for its tolerance")
    require(type(actual) is type(expected) and not isinstance(actual, tuple), "needs two tensors of one type")
    check = Check(name + at(source.op.location), kind, float(most), float(least))
    pairs = (
        [(actual.real, expected.real), (actual.imag, expected.imag)]
        if isinstance(actual, Complex)
        else [(actual, expected)]
    )
    for pair in pairs:
        source.walker.check(check, *pair)


@reads(*(f"check.expect_{kind}{suffix}" for kind in _CHECK_OPS for suffix in ("", "_const")), any_value=True)
def check(source: Source, actual: Any, expected: Any = None) -> None:
    _check(source, source.name, _CHECK_OPS, actual, _literal(source) if expected is None else expected)


@reads("stablehlo.custom_call", any_value=True)
def custom_call(source: Source, *operands: Any) -> Any:
    """A target that can be compiled has a reader under ``@`` and its name."""
    target = _name(source, "call_target_name")
    if target in _HINTS:
        return list(operands)
    if target in (f"check.expect_{kind}" for kind in _CHECK_CALLS):
        require(len(operands) == 2, f"@{target} takes 2 operands, not {len(operands)}")
        return _check(source, target, _CHECK_CALLS, *operands)
    if f"@{target}" not in READERS:
        raise UnsupportedError(f"the target @{target} is code outside the file, and cannot be compiled")
    shapes = source.integers("indices_of_shape_operands", ())  # of its results, which its reader works out
    operands = tuple(each for number, each in enumerate(operands) if number not in shapes)
    require_operands(READERS[f"@{target}"], operands)
    return READERS[f"@{target}"](source, *operands)
