"""Runs emitted programs under ttnn's Python. Each line of standard input names one that has inputs.pt beside it.

On the mock device, which computes nothing, each op's own golden function gives the values beside it.
"""

import importlib.util
import json
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)

import torch  # noqa: E402
import ttnn  # noqa: E402
from chip_by_chip import ChipByChip  # noqa: E402
from trace_rules import Traces  # noqa: E402

TYPES = {ttnn.float32: torch.float32, ttnn.int32: torch.int32, ttnn.uint32: torch.int64}


class Twin:
    """A tensor of the mock device, and the values that it would hold."""

    def __init__(self, real, values):
        self.real, self.dtype, self.layout = real, real.dtype, real.layout
        self.fill(values)

    @property
    def padded_shape(self):
        return self.real.padded_shape

    def fill(self, values):
        self.values = values.as_subclass(torch.Tensor).to(TYPES.get(self.dtype, torch.bfloat16))
        self.values = self.values.float() if self.values.is_floating_point() else self.values

    def device(self):
        return self.real.device()


def _each(value, part):
    if isinstance(value, list):
        return [_each(item, part) for item in value]
    return getattr(value, part) if isinstance(value, Twin) else value


def _call(function, part, args, kwargs):
    return function(*(_each(x, part) for x in args), **{key: _each(x, part) for key, x in kwargs.items()})


def _prepared_weights(*, weight_tensor, conv_config, **_):
    """Its rows on the card are output channels."""
    rows = weight_tensor.movedim(0, -1).reshape(-1, weight_tensor.shape[0]).contiguous()
    held = ttnn.to_torch(ttnn.from_torch(rows, dtype=conv_config.weights_dtype, layout=ttnn.TILE_LAYOUT))
    return held.reshape(*weight_tensor.shape[1:], -1).movedim(-1, 0)


def _convolution(*, bias_tensor=None, **others):
    """Its golden does not know that a prepared bias is padded."""
    bias = None if bias_tensor is None else bias_tensor[..., : others["out_channels"]]
    return ttnn.get_golden_function(ttnn.conv2d)(bias_tensor=bias, **others)


def _rotary(x, cos, sin, **_):
    """Its golden takes one position at a time."""
    golden = ttnn.get_golden_function(ttnn.experimental.rotary_embedding)
    return torch.cat([golden(x[:, :, n : n + 1], cos, sin, n) for n in range(x.shape[2])], 2)


def _pool_input(x, batch, height, width, channels, padding, pad_fill_value):
    image, (top, bottom, left, right) = x.reshape(batch, height, width, channels).movedim(3, 1), padding
    if (top, left) == (bottom, right):
        return image, (top, left)
    return torch.nn.functional.pad(image, (left, right, top, bottom), value=pad_fill_value), 0


# The pools' goldens import these from Tenstorrent's own tests, which the wheel leaves out.
sys.modules["tests.sweep_framework.sweep_utils.pool2d_common"] = SimpleNamespace(
    prepare_torch_pool_input=_pool_input,
    pool_output_to_flat_nhwc=lambda x: x.movedim(1, 3).reshape(1, 1, -1, x.shape[1]),
)

WITHOUT_GOLDEN = {
    "to_device": lambda x, _: x,
    "to_memory_config": lambda x: x,
    "from_device": lambda x: x,
    "prepare_conv_weights": _prepared_weights,
    "conv2d": _convolution,
    "rotary_embedding": _rotary,
}


class Golden:
    """Stands for the ttnn module. With ``traces``, it follows what a program does with those."""

    def __init__(self, module, traces=None):
        self._module, self._traces = module, traces

    def __getattr__(self, name):
        if name.endswith(("_trace", "_trace_capture", "_device_tensor")):
            return getattr(self._traces, name)
        found = getattr(self._module, name)
        if name in ("transformer", "experimental"):
            return Golden(found, self._traces)
        if name not in WITHOUT_GOLDEN and not hasattr(found, "python_fully_qualified_name"):
            return found

        def both(*args, **kwargs):
            real = _call(found, "real", args, kwargs)
            self._traces.saw(name, args, kwargs)
            if name == "copy":
                args[1].values = args[0].values
                return args[1]
            if name in ("deallocate", "to_torch"):
                return None if name == "deallocate" else args[0].values
            if kwargs.get("return_weights_and_bias"):
                return None, [Twin(real[1][0], _call(_prepared_weights, "values", args, kwargs))]
            if name == "conv2d" and (bias := kwargs.get("bias_tensor")):  # the kernel deals both to its cores alike
                assert bias.padded_shape[-1] == kwargs["weight_tensor"].padded_shape[-1], "the bias is padded wrongly"
            if name == "from_torch":
                return Twin(real, ttnn.to_torch(real))
            golden = WITHOUT_GOLDEN.get(name) or ttnn.get_golden_function(found)

            def compute():
                unplaced = {key: value for key, value in kwargs.items() if key != "memory_config"}
                values = _call(golden, "values", args, unplaced)
                assert name.startswith("prepare") or tuple(real.shape) == values.shape, f"{name} gives {real.shape}"
                return values

            return self._traces.made(Twin(real, compute()), compute)

        return both


def run(path, devices):
    spec, folder = importlib.util.spec_from_file_location(path.stem, path), path.parent
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    if path.stem == "kernel":  # it has no golden, so only a simulator or a card gives its values
        devices[:] = devices or [ttnn.open_device(device_id=0)]
        torch.save(module.run(devices[0], *torch.load(folder / "inputs.pt")), folder / "outputs.pt")
        return
    mesh = getattr(module, "MESH", None)
    if not devices:
        devices.append(
            ttnn.open_device(device_id=0, l1_small_size=module.L1_SMALL_BYTES) if mesh else module.open_device()
        )
    if "TT_METAL_SIMULATOR" not in os.environ:
        module.ttnn = Golden(ttnn, traces := Traces())
    if mesh:
        module.ttnn = ChipByChip(module.ttnn, mesh)
    model, calls, outputs = module.Model(devices[0]), torch.load(folder / "inputs.pt"), []
    for inputs, new_weights in calls:
        for name, values in new_weights.items():
            model.weights[name].copy_(values)
        outputs.append((model(*inputs), inputs))
    torch.save(outputs, folder / "outputs.pt")
    if "TT_METAL_SIMULATOR" not in os.environ:
        (folder / "traces.json").write_text(json.dumps(traces.counts))


def main():
    devices = []
    try:
        for line in sys.stdin:
            try:
                answer = run(Path(line.strip()), devices)
            except Exception:
                answer = traceback.format_exc().partition("backtrace:")[0][-1500:]
            print(json.dumps(answer), file=answers, flush=True)
    finally:
        for device in devices:
            ttnn.close_device(device)


main()
