"""What every emitted folder has: the launch plan as data, the code that runs it, and the weights."""

import base64
import json
import re
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from tilewright.dtypes import Spec
from tilewright.runtime import structure
from tilewright.runtime.places import without_folders
from tilewright.runtime.saved import Saved
from tilewright.runtime.weights import read
from tilewright.targets.folder import write_folder
from tilewright.targets.gpu.artifact import GpuArtifact


def source_of(package: Any, name: str) -> str:
    """A file of ours, as it reads in a folder that has the others which it imports."""
    return re.sub(
        r"tilewright\.targets\.\w+\.", "", resources.files(package).joinpath(name).read_text(encoding="utf-8")
    )


def _described(spec: Spec, **more: Any) -> dict[str, Any]:
    return {**more, "shape": spec.shape, "dtype": spec.dtype.numpy.name}


def program_files(artifact: GpuArtifact, source: Saved, **more: Any) -> dict[str, str]:
    image, signature = artifact.image.with_places(without_folders), source.signature
    program = {
        "arch": artifact.arch,
        "inputs": [_described(each._spec, name=each.name) for each in signature.inputs],
        "weights": [_described(each.spec, name=each.name) for each in source.weights],
        "seeds": signature.seeded,
        "results": list(map(_described, image.results)),
        "returned": structure.count(signature.results),
        "writes": signature.writes,
        "updates": image.updates,
        "used": image.used,
        "preparations": [[*each.entry[:1], *each.entry[2:], *each[1:]] for each in image.preparations],
        "constants": [base64.b64encode(each).decode() for each in image.constants],
        "plan": image.settled_plan(),
    }
    text = f'"""What model.py runs."""\n\nimport json\n\nPROGRAM = json.loads({json.dumps(program | more)!r})\n'
    return {"program.py": text, "replay.py": source_of(__package__, "replay.py")}


def write_numpy_folder(
    artifact: GpuArtifact,
    source: Saved,
    folder: Path,
    kernels: Any,
    texts: Mapping[str, str],
    data: Mapping[str, bytes] = {},
) -> None:
    """For a GPU that torch does not know. Each of the ``kernels`` is its symbol, its file and its facts."""
    texts = {
        **program_files(artifact, source, kernels=kernels),
        "model.py": source_of(__package__, "model.py.txt"),
        **texts,
    }
    write_folder(folder, texts, {"weights": {each.name: read(each) for each in source.weights}}, data)
