"""A program in hardware. Weights become its constants, so it is built again whenever they change."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tilewright.errors import OptionError
from tilewright.ir.functions import entries, types_of
from tilewright.ir.spelling import printed
from tilewright.runtime.arrays import Array, as_numpy
from tilewright.runtime.executable import Executable, Weights
from tilewright.runtime.locks import ForkSafeLock
from tilewright.runtime.saved import Saved
from tilewright.runtime.signed import write_sources
from tilewright.runtime.weights import read
from tilewright.targets.interface import Artifact, Device, Unit
from tilewright.targets.verilog.built import Hardware
from tilewright.targets.verilog.hardware.bench import bench, vectors
from tilewright.targets.verilog.logic.circt import circt_text
from tilewright.targets.verilog.logic.names import KEYWORDS
from tilewright.targets.verilog.logic.systemverilog import systemverilog
from tilewright.targets.verilog.report import Report, facts_of

_MOST_VECTORS = 256


class VerilogArtifact(Artifact):
    def __init__(self, unit: Unit, options: Any) -> None:
        self.options, self._ttir, self._signature, self._weights = options, unit.ttir, unit.signature, unit.weights
        self.arguments, self.results = types_of(entries(unit.take_module())[0])
        self._latest: dict[bytes, Hardware] = {}
        self._lock = ForkSafeLock()
        self.hardware()

    def hardware(self, weights: Weights | None = None) -> Hardware:
        """For the weights as they are now."""
        own = self._weights | {n: each for n, each in (weights or {}).items() if n in self._weights}
        state, digest = {n: read(own.pop(n)) for n in self._signature.writes if n in own}, xxhash.xxh3_128()
        for array in (values := {n: read(each) for n, each in own.items()}).values():
            digest.update(array.reshape(-1).view(np.uint8).data)
        with self._lock:
            if (key := digest.digest()) not in self._latest:
                copies = {position: each.copy() for position, each in values.items()}
                self._latest = {key: Hardware(self._ttir, self._signature, self.options, copies, state)}
            return self._latest[key]

    def text(self, stage: str) -> str:
        if stage in ("hw", "verilog"):
            return (circt_text if stage == "hw" else systemverilog)(self.hardware().design.top)
        return printed(self.hardware().lowered(stage))

    def summary(self, source: Saved) -> tuple[dict[str, Any], str]:
        hardware = self.hardware()
        facts = {"items": hardware.formulas.items, "cycles": hardware.design.cycles}
        kind = "a datapath" if hardware.units is None else f"loops with {hardware.units} units"
        return facts, f"{kind}; {facts['items']:,} items of {facts['cycles']:,} cycles"

    def options_to_save(self) -> dict[str, Any]:
        ranges = self.hardware().ranges
        return super().options_to_save() | ({"ranges": ranges} if ranges else {})

    def report(self, profile: Path | None) -> Report:
        if profile:
            raise self.refuse("profile")
        return Report([facts_of(self.hardware())])

    def emit(self, source: Saved, path: Path) -> None:
        """``path`` is a folder for ``model.sv``, or that file's own path under another name."""
        folder, name = (path.parent, path.stem) if path.suffix == ".sv" else (path, "model")
        if (
            not re.fullmatch(r"[a-z](_?[a-z0-9])*", name)
            or name in KEYWORDS
            or name.endswith(("_valid", "_ready", "_data"))
        ):
            raise OptionError(
                f"the file's name is also its module's, so it must be a free word in lower case: {name!r} is not"
            )
        hardware = self.hardware(dict(enumerate(source.weights, len(source.signature.inputs))))
        design, inputs = hardware.named(name), hardware.encode(hardware.typical_inputs(_MOST_VECTORS))
        items = len(next(iter(inputs.values())))
        texts = {f"{name}.sv": systemverilog(design.top), f"{name}_tb.sv": bench(design, items)}
        write_sources(
            folder,
            {
                file: text.rstrip()
                for file, text in (texts | vectors(design, inputs | hardware.simulator(inputs)[0])).items()
            },
        )


class _Running(Executable):
    def __init__(self, artifact: VerilogArtifact) -> None:
        self.artifact = artifact

    def __call__(self, arguments: dict[int, Array], weights: Weights) -> Sequence[Array]:
        hardware = self.artifact.hardware(weights)
        given = {n: as_numpy(arguments[n] if n in arguments else read(weights[n])) for n in hardware.formulas.inputs}
        run = hardware.simulator if hardware.options.device == "sim" else hardware.verilated
        codes = run(hardware.encode(given))[0]
        with np.errstate(over="ignore"):
            pairs = zip(hardware.formulas.outputs, self.artifact.results, strict=True)
            return [x.dtype.decode(codes[x]).astype(spec.dtype.numpy).reshape(spec.shape) for x, spec in pairs]


class VerilogDevice(Device):
    def load(self, artifact: VerilogArtifact) -> Executable:
        return _Running(artifact)
