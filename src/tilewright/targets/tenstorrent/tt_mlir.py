"""The options of tt-mlir's ``--ttir-to-ttnn-backend-pipeline``, as ours."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from xdsl.dialects.builtin import ModuleOp

from tilewright.errors import OptionError
from tilewright.ir.mesh import mesh_of
from tilewright.ir.passes import Compilation, Pass
from tilewright.ir.ttnn import TTNN_CALLS
from tilewright.targets.tenstorrent.options import CardOptions
from tilewright.targets.tenstorrent.pipeline import pipeline

_SWITCH = {"true": True, "1": True, "": True, "false": False, "0": False}
_CHOICES: dict[str, dict[str, Any]] = {
    "enable-const-eval": _SWITCH,
    "enable-cpu-hoisted-const-eval": _SWITCH,
    "experimental-weight-dtype": {"none": "bf16", "bfp_bf8": "bfp8", "bfp_bf4": "bfp4", "bfp8": "bfp8", "bfp4": "bfp4"},
    "mock-system-desc-arch": {"wormhole_b0": "n150", "blackhole": "p150"},
    "optimization-level": {"0": "dram", "1": "dram", "2": "auto"},
}
_KEYWORDS = {
    "mock-system-desc-arch": "target",
    "experimental-weight-dtype": "weight_dtype",
    "optimization-level": "policy",
    "tensor-l1-usage-cap": "l1_cap",
    "override-output-layout": "layouts",
    "mesh-shape": "mesh",
}
_IGNORED = {"system-desc-path": "mock-system-desc-arch chooses the chip"}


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
        raise OptionError(f"tensor-l1-usage-cap must be a number, not {text!r}")
    return float(text)


_READERS: dict[str, Callable[[str], Any]] = {"tensor-l1-usage-cap": _share, "override-output-layout": _layouts}
_READERS["mesh-shape"] = str


class BackendPipeline(Pass):
    """Runs a card's whole pipeline, and takes the options of tt-mlir's."""

    name = "ttir-to-ttnn-backend-pipeline"
    gives = TTNN_CALLS
    options: CardOptions

    @classmethod
    def keywords(cls, given: Mapping[str, str]) -> dict[str, Any]:
        """Says on stderr which of them it ignores."""
        read: dict[str, Any] = {}
        for name, value in given.items():
            if name in _READERS:
                read[name] = _READERS[name](value)
            elif name not in _CHOICES:
                print(
                    f"warning: {name} is ignored: {_IGNORED.get(name, 'there is no such option here')}", file=sys.stderr
                )
            elif value.lower() in _CHOICES[name]:
                read[name] = _CHOICES[name][value.lower()]
            else:
                raise OptionError(f"{name} must be one of {', '.join(filter(None, _CHOICES[name]))}, not {value!r}")
        where = "host" if read.get("enable-cpu-hoisted-const-eval", True) else "device"
        ours = {_KEYWORDS[name]: value for name, value in read.items() if name in _KEYWORDS}
        return ours | {"const_eval": where if read.get("enable-const-eval", True) else "off"}

    def apply(self, module: ModuleOp) -> None:
        Compilation(module, pipeline(self.options.replace(mesh=self.options.mesh or mesh_of(module)))).run_to("ttnn")
