"""The runtimes that `tilewright bench` races. Each is given one model, and gives back a call that runs it."""

import io
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from tilewright.api.sources import Source
from tilewright.cli.tensors import copied
from tilewright.errors import OptionError
from tilewright.runtime import structure
from tilewright.runtime.arrays import as_numpy

Run = Callable[[], Sequence[Any]]


@contextmanager
def _silenced() -> Iterator[None]:
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)


class _Flat(torch.nn.Module):
    def __init__(self, model: Any, arguments: structure.Structure) -> None:
        super().__init__()
        self.model, self.arguments = model, arguments

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = structure.rebuild(self.arguments, iter(tensors))
        return [tensor for _, tensor in structure.flatten(self.model(*args, **kwargs))[1]]


class Peers:
    def __init__(self, source: Source, threads: int, scratch: Path) -> None:
        self._source, self._threads, self._scratch = source, threads, scratch
        self._model, self._is_on_gpu = source.eager(), source.device != "cpu"
        torch.set_num_threads(threads)

    def _running(self, model: Callable[..., Any]) -> Run:
        args, kwargs = copied((self._source.args, self._source.kwargs))

        def run() -> Sequence[Any]:
            with torch.no_grad():
                results = [tensor for _, tensor in structure.flatten(model(*args, **kwargs), splits=False)[1]]
            if self._is_on_gpu:
                torch.cuda.synchronize(self._source.device)
            return results

        return run

    def eager(self) -> Run:
        return self._running(self._model)

    def inductor(self) -> Run:
        """With frozen weights and on a GPU with CUDA graphs, which are its fastest settings for inference."""
        run = self._running(
            torch.compile(self._model, dynamic=False, mode="reduce-overhead" if self._is_on_gpu else None)
        )
        with torch._inductor.config.patch(freezing=True):
            run()
        return run

    @cached_property
    def _onnx(self) -> tuple[str, list[Any]]:
        arguments, leaves = structure.flatten((self._source.args, self._source.kwargs))
        tensors, path = tuple(tensor for _, tensor in leaves), str(self._scratch / "model.onnx")
        flat = _Flat(self._model, arguments)
        flat.training = False
        with torch.no_grad():
            torch.onnx.export(flat, tensors, path, dynamo=True)
        return path, [as_numpy(tensor.contiguous()) for tensor in tensors]

    def onnxruntime(self) -> Run:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self._threads, 3
        session = onnxruntime.InferenceSession(self._onnx[0], options, providers=["CPUExecutionProvider"])
        feeds = {each.name: array for each, array in zip(session.get_inputs(), self._onnx[1], strict=True)}
        return lambda: session.run(None, feeds)

    def openvino(self) -> Run:
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # it would report the import
        import openvino

        settings = {
            "INFERENCE_NUM_THREADS": self._threads,
            "INFERENCE_PRECISION_HINT": "f32",
            "ENABLE_CPU_PINNING": False,
        }
        request = openvino.Core().compile_model(self._onnx[0], "CPU", settings).create_infer_request()
        return lambda: request.infer(self._onnx[1], share_outputs=True).to_tuple()

    def start(self, name: str) -> Run:
        """Raises whatever the peer does when it cannot run the model."""
        if self._is_on_gpu and name in _PACKAGES:
            raise OptionError("it is raced only on the CPU")
        if absent := [
            package for package in _PACKAGES.get(name, ()) if package not in sys.modules and not find_spec(package)
        ]:
            raise ModuleNotFoundError(f"{absent[0]} is not installed")
        with _silenced():
            run: Run = getattr(self, name)()
        return run


_PACKAGES = {"onnxruntime": ("onnxruntime", "onnxscript"), "openvino": ("openvino", "onnxscript")}
