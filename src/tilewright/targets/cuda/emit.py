"""Writes a program as a folder that runs with no Tilewright and no assembler."""

import base64
import json
from dataclasses import replace
from importlib import resources
from pathlib import Path
from typing import Any

from tilewright.dtypes import BY_NUMPY_NAME, Spec
from tilewright.graph.seeded import seeded
from tilewright.graph.to_torch.torch_module import torch_module_of
from tilewright.runtime import structure
from tilewright.runtime.places import without_folders
from tilewright.runtime.saved import Saved
from tilewright.runtime.weights import read
from tilewright.targets.cuda.artifact import CudaArtifact
from tilewright.targets.cuda.assembler import HOST
from tilewright.targets.folder import write_folder


def _source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8").replace(f"{__package__}.", "")


def _described(spec: Spec, **more: Any) -> dict[str, Any]:
    return {**more, "shape": spec.shape, "dtype": spec.dtype.numpy.name}


def emit_folder(artifact: CudaArtifact, source: Saved, folder: Path) -> None:
    image = (artifact if artifact.assembles else replace(artifact, assembles=True)).image.with_places(without_folders)
    signature, stems = source.signature, [f"kernels/{each.symbol}_{artifact.arch}" for each in image.code]
    program = {
        "arch": artifact.arch,
        "narrows_weights": artifact.options.weight_dtype != "f32",
        "host": HOST,
        "tf32": artifact.tf32,
        "inputs": [_described(each._spec, name=each.name) for each in signature.inputs],
        "weights": [_described(each.spec, name=each.name) for each in source.weights],
        "seeds": signature.seeded,
        "results": list(map(_described, image.results)),
        "returned": structure.count(signature.results),
        "writes": signature.writes,
        "updates": image.updates,
        "used": image.used,
        "preparations": [[*each.entry[:1], *each.entry[2:], *each[1:]] for each in image.preparations],
        "kernels": [[each.symbol, f"{stem}.cubin"] for each, stem in zip(image.code, stems, strict=True)],
        "constants": [base64.b64encode(each).decode() for each in image.constants],
        "plan": image.settled_plan(),
    }
    examples = seeded(source.ttir, signature) if signature.inputs else []
    texts = {name: _source(name) for name in ("replay.py", "driver.py")}
    texts |= {
        "model.py": _source("model.py.txt"),
        "check.py": _source("check.py.txt"),
        "reference.py": torch_module_of(source),
    }
    texts["program.py"] = f'"""What model.py runs."""\n\nimport json\n\nPROGRAM = json.loads({json.dumps(program)!r})\n'
    data = {f"{stem}.tileirbc": each.bytecode for each, stem in zip(image.code, stems, strict=True)}
    data |= {f"{stem}.cubin": each.cubin for each, stem in zip(image.code, stems, strict=True)}
    weights = {each.name: read(each) for each in source.weights}
    small = {name: x for name, x in weights.items() if not BY_NUMPY_NAME[x.dtype.name].is_float}
    small |= {f"input {number}": x for number, x in enumerate(examples)}
    write_folder(folder, texts, {"weights": weights, "example": small}, data)
