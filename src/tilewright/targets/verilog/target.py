"""SystemVerilog as a target."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from tilewright.errors import OptionError
from tilewright.options import ByPath, Group, Kind, Options, amount, by_path, choice, option, whole_number
from tilewright.runtime.arrays import Array, as_numpy
from tilewright.runtime.comparing import correlation
from tilewright.runtime.saved import Saved
from tilewright.targets.interface import Artifact, Device, Target, Unit
from tilewright.targets.verilog.calibration import Calibration
from tilewright.targets.verilog.formats import parse_format

if TYPE_CHECKING:
    from tilewright.ir.passes import Stage

MOST_UNITS, _LEAST_PCC = 256, 0.99
_FORMAT = by_path(
    Kind("`f32`, `f16`, `bf16`, `eEmM`, `qI.F` or `qN`", lambda name, given: str(parse_format(name, given)))
)


def _ulps(name: str, given: Any) -> float:
    if not 0.51 <= (found := amount(name, given, "from 0.51 to 4096")) <= 4096:
        raise OptionError(f"{name} must be from 0.51 to 4096, not {given!r}")
    return found


def _ranges(name: str, given: Any) -> list[list[float]]:
    with suppress(TypeError, ValueError):
        pairs = [[float(low), float(high)] for low, high in given]
        if all(low <= high for low, high in pairs):
            return pairs
    raise OptionError(f"{name} must be pairs of a low number and a high one, not {given!r}")


def _path(name: str, given: Any) -> str:
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"{name} takes a file's path, not {type(given).__name__}")
    return os.fsdecode(given)


@attrs.frozen(kw_only=True, slots=False)
class VerilogOptions(Options):
    activation_dtype: ByPath = option(
        Group.PRECISION,
        _FORMAT,
        None,
        "The format of inputs, results and what lies between. By default, the model's own.",
    )
    weight_dtype: ByPath = option(
        Group.PRECISION, _FORMAT, None, "The format of weights. By default, that of their layer's activations."
    )
    calibration: Calibration | None = option(
        Group.PRECISION,
        Kind("A list of calls' arguments, or of `.npz` files", Calibration.of, list[Path], list, "FILE"),
        None,
        "Typical inputs. They give each tensor's range, and the report's errors and the test bench's vectors.",
        saved=False,
    )
    ranges: list[list[float]] | None = option(
        Group.PRECISION,
        Kind("Pairs, as `LOW:HIGH`", _ranges, list[str], lambda pairs: [each.split(":") for each in pairs], "LOW:HIGH"),
        None,
        "What calibration has found, as the report lists it. A saved program keeps these, and not the inputs.",
    )
    function_error: float = option(
        Group.PRECISION,
        Kind("From 0.51 to 4096", _ulps, float),
        1.0,
        "The most that a function such as `exp` may err, in units of the last place.",
    )
    guard_bits: int = option(
        Group.PRECISION,
        whole_number(64, least=0),
        1,
        "The bits that a sum of floats keeps beyond those that its rounding needs.",
    )
    structure: str = option(
        Group.TARGET,
        choice("auto", "datapath", "loops"),
        "auto",
        "Whether every operator is laid out, or loops share them. By default, by size.",
    )
    units: int | None = option(
        Group.TARGET,
        whole_number(MOST_UNITS),
        None,
        "The terms that each loop sums at once, by default 4; or the elements that an elementwise model takes at once.",
    )
    clock_period: float | None = option(
        Group.TARGET,
        Kind("A time in ns", lambda name, given: amount(name, given, "a time in ns"), float),
        None,
        "What to pipeline for. By default, logic is not cut.",
    )
    rom_bits: int = option(
        Group.TARGET,
        whole_number(1 << 20, least=0),
        2048,
        "A weight of more bits than this sits behind the memory port.",
    )
    device: str = option(
        Group.RUN,
        choice("sim", "verilator"),
        "sim",
        "What runs a call: a bit-exact model, or the SystemVerilog itself.",
        saved=False,
    )
    stalls: int = option(
        Group.RUN, whole_number(90, least=0), 25, "How often each port stalls under Verilator, in percent.", saved=False
    )
    liberty: str | None = option(
        Group.RUN,
        Kind("A path", _path, Path, metavar="FILE"),
        None,
        "The library of cells for the report's area and delay.",
        saved=False,
    )

    def check_generator(self) -> None:
        raise OptionError("a generator has no hardware form; compile one of the model's layers")


class Verilog(Target):
    title = "hardware"
    options = VerilogOptions
    translations = "hw", "verilog"
    emits = ("verilog",)
    has_reports = reports_on_weights = True

    def pipeline(self, options: VerilogOptions) -> "list[Stage]":
        from tilewright.targets.verilog.pipeline import pipeline

        return pipeline(options, {})

    def build(self, unit: Unit, options: VerilogOptions) -> Artifact:
        from tilewright.targets.verilog.artifact import VerilogArtifact

        return VerilogArtifact(unit, options)

    def device(self, options: VerilogOptions) -> Device:
        from tilewright.targets.verilog.artifact import VerilogDevice

        return VerilogDevice()

    def emit(self, artifact: Any, source: Saved, path: Path, kind: str) -> None:
        artifact.emit(source, path)

    def agreement(self, results: Sequence[Array], expected: Sequence[Array]) -> dict[str, Any]:
        """Its formats may be far narrower than eager's."""
        found, pairs = super().agreement(results, expected), zip(results, expected, strict=True)
        pcc = min(correlation(*map(as_numpy, pair)) for pair in pairs)
        return found | {"pcc": pcc, "agrees": found["agrees"] or pcc >= _LEAST_PCC}
