"""Writes a program as a folder that runs with no Tilewright and no assembler."""

from dataclasses import replace
from pathlib import Path

from tilewright.dtypes import BY_NUMPY_NAME
from tilewright.graph.seeded import seeded
from tilewright.graph.to_torch.torch_module import torch_module_of
from tilewright.runtime.saved import Saved
from tilewright.runtime.weights import read
from tilewright.targets.cuda.artifact import CudaArtifact
from tilewright.targets.cuda.assembler import HOST
from tilewright.targets.folder import write_folder
from tilewright.targets.gpu.emit import program_files, source_of


def emit_folder(artifact: CudaArtifact, source: Saved, folder: Path) -> None:
    artifact = artifact if artifact.assembles else replace(artifact, assembles=True)
    stems = [(each, f"kernels/{each.symbol}_{artifact.arch}") for each in artifact.image.code]
    kernels, narrows = [[x.symbol, f"{stem}.cubin"] for x, stem in stems], artifact.options.weight_dtype != "f32"
    texts = program_files(artifact, source, narrows_weights=narrows, host=HOST, tf32=artifact.tf32, kernels=kernels)
    texts |= {name: source_of(__package__, name) for name in ("driver.py", "gpus.py")}
    texts |= {name: source_of(__package__, f"{name}.txt") for name in ("model.py", "check.py")}
    texts["reference.py"] = torch_module_of(source)
    data = {f"{stem}.tileirbc": x.bytecode for x, stem in stems} | {f"{stem}.cubin": x.binary for x, stem in stems}
    weights = {each.name: read(each) for each in source.weights}
    small = {name: x for name, x in weights.items() if not BY_NUMPY_NAME[x.dtype.name].is_float}
    small |= {
        f"input {n}": x for n, x in enumerate(seeded(source.ttir, source.signature) if source.signature.inputs else [])
    }
    write_folder(folder, texts, {"weights": weights, "example": small}, data)
