"""The CPU as the host of other targets: it folds their constants, and runs their hoisted ops and their simulators."""

from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp

from tilewright.runtime import cache
from tilewright.runtime.limits import threads_for
from tilewright.targets.cpu.codegen import object_code
from tilewright.targets.cpu.image import Image as Image
from tilewright.targets.cpu.machine import host as host
from tilewright.targets.cpu.native import Library
from tilewright.targets.cpu.pipeline import Recipe
from tilewright.targets.cpu.pipeline import graph_passes as graph_passes
from tilewright.targets.cpu.runner import LoadedImage


def load(image: Image, threads: int | None) -> LoadedImage:
    return LoadedImage(image, threads_for(threads))


def on_host(module: ModuleOp, threads: int | None, after: str = "ttir") -> LoadedImage:
    """Compiles a module that is at that stage, and uses it up."""
    return load(Recipe(host()).compile(module, after), threads)


def load_llvm(text: str) -> Library:
    return Library(object_code(f'target triple = "{host().triple}"\n{text}', host()))


def cached_for_host(identity: str, module: Callable[[], ModuleOp]) -> Image:
    """The module is made only if the code cache has nothing under that text."""
    if data := cache.PROGRAMS.fetch(key := f"{host()}\n{identity}"):
        return Image.from_bytes(data)
    cache.PROGRAMS.store({key: (image := Recipe(host()).compile(module())).to_bytes()})
    return image
