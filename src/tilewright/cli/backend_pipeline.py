"""The options of tt-mlir's ``--ttir-to-ttnn-backend-pipeline``, as ours."""

import re
import sys
from collections.abc import Callable
from typing import Any

import typer

from tilewright.options import Options

BACKEND_PIPELINE = "ttir-to-ttnn-backend-pipeline"
_SWITCH = {"true": True, "1": True, "": True, "false": False, "0": False}
_CHOICES: dict[str, dict[str, Any]] = {
    "enable-const-eval": _SWITCH,
    "enable-cpu-hoisted-const-eval": _SWITCH,
    "experimental-weight-dtype": {"none": "bf16", "bfp_bf8": "bfp8", "bfp_bf4": "bfp4", "bfp8": "bfp8", "bfp4": "bfp4"},
    "mock-system-desc-arch": {"wormhole_b0": "n150", "blackhole": "p150"},
    "optimization-level": {"0": "dram", "1": "dram", "2": "auto"},
}
# Each has the values that ask for nothing, and why any other has no effect.
_IGNORED = {
    "system-desc-path": ((), "mock-system-desc-arch chooses the chip"),
}


def _layouts(text: str) -> dict[str, str]:
    """From ``op1=4x4:l1:block_sharded:tile:bf16,op2=dram``, whose parts may come in any order."""
    layouts = {}
    for name, _, spelled in (each.rpartition("=") for each in text.split(",")):
        parts = set(spelled.lower().split(":"))
        grid = next((each for each in parts if re.fullmatch(r"\d{1,4}x\d{1,4}", each)), None)
        scheme = next((each for each in parts if each.endswith("_sharded")), None)
        if rest := parts - {grid, scheme, "l1", "dram", "interleaved"}:
            print(
                f"warning: {', '.join(sorted(map(str, rest)))} is ignored: a layout only places a result",
                file=sys.stderr,
            )
        if scheme and grid:
            rows, columns = map(int, grid.split("x"))
            layouts[name] = f"{scheme}:{grid if scheme == 'block_sharded' else rows * columns}"
        elif scheme or parts & {"l1", "dram"}:
            layouts[name] = scheme or ("l1" if "l1" in parts else "dram")
    return layouts


def _share(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+", text):
        raise typer.BadParameter(
            f"tensor-l1-usage-cap must be a number, not {text!r}", param_hint=f"--{BACKEND_PIPELINE}"
        )
    return float(text)


_READERS: dict[str, Callable[[str], Any]] = {"tensor-l1-usage-cap": _share, "override-output-layout": _layouts}
_READERS["mesh-shape"] = str


def backend_options(text: str) -> Options:
    """Says on stderr which of them it ignores."""
    given: dict[str, Any] = {}
    for name, value in re.findall(r"([^\s=]+)=?(\S*)", text):
        if name in _READERS:
            given[name] = _READERS[name](value)
            continue
        if name in _CHOICES and value.lower() not in _CHOICES[name]:
            choices = ", ".join(filter(None, _CHOICES[name]))
            raise typer.BadParameter(
                f"{name} must be one of {choices}, not {value!r}", param_hint=f"--{BACKEND_PIPELINE}"
            )
        given[name] = _CHOICES.get(name, {}).get(value.lower())
        idle, reason = _IGNORED.get(name, ((value,), "") if name in _CHOICES else ((), "there is no such option here"))
        if value not in idle:
            print(f"warning: {name} is ignored: {reason}", file=sys.stderr)
    where = "host" if given.get("enable-cpu-hoisted-const-eval", True) else "device"
    return Options(
        given.get("mock-system-desc-arch", "n150"),
        weight_dtype=given.get("experimental-weight-dtype"),
        const_eval=where if given.get("enable-const-eval", True) else "off",
        policy=given.get("optimization-level"),
        l1_cap=given.get("tensor-l1-usage-cap"),
        layouts=given.get("override-output-layout"),
        mesh=given.get("mesh-shape"),
    )
