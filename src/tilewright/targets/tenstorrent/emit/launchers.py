"""The parts of ``model.py`` for its tile kernels: their C++, and a function that launches each."""

from xdsl.dialects.builtin import ModuleOp

from tilewright.graph.to_torch.torch_module import Names
from tilewright.ir import ttnn
from tilewright.targets.tenstorrent.generic import generic


class Launchers:
    def __init__(self, module: ModuleOp, fresh: Names) -> None:
        texts = dict.fromkeys(op.settings["program"] for op in module.walk() if isinstance(op, ttnn.GenericOp))
        #: By a kernel's text.
        self.names = {text: fresh.fresh(f"{generic(text).program['title'].lower()}_kernel") for text in texts}
        self.parts, self.reserved = list[str](), [*self.names.values()]
        if not texts:
            return
        from tilewright.kernels.metalium import launch  # it is slow to import

        self.parts += list(launch.RUNTIME.values())[: list(launch.RUNTIME).index("to_card")]
        self.reserved += launch.RUNTIME
        for text, name in self.names.items():
            threads = launch.sources(program := generic(text).program)
            constants = {kind: f"{name}_{kind}".upper() for kind in threads}
            self.parts += (f"{constants[kind]} = {launch.as_string(cpp.text)}" for kind, cpp in threads.items())
            self.parts.append(launch.function(program, name, threads, constants.__getitem__))
            self.reserved += constants.values()
