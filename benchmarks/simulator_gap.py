"""How far our simulator's error is from that of Tenstorrent's. It needs TTNN_PYTHON and TT_METAL_SIMULATOR."""

import sys
from pathlib import Path

import torch
from printing import header, row

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from tenstorrent.real_ttnn import SIMULATED, Runner
from tenstorrent.rows import ROWS, Row, compiled
from tenstorrent.test_programs import bert, llama, resnet

from tilewright.runtime.comparing import relative_error

NAMES = (
    "linear",
    "linear in bfp8",
    "linear in lofi",
    "linear summed in bf16",
    "conv2d",
    "layer_norm",
    "softmax",
    "attention",
)


def first(results):
    return (results if isinstance(results, torch.Tensor) else results[0]).detach().numpy()


def main():
    assert SIMULATED, "TT_METAL_SIMULATOR is not set"
    models = {make.__name__: make() for make in (bert, llama, resnet)}
    cases = {name: ROWS[name] for name in NAMES}
    cases |= {f"a small {name}": Row("", model.eval(), args, {}) for name, (model, args) in models.items()}
    header("Program", "Ours", "Tenstorrent's")
    with Runner(SIMULATED) as runner:
        for name, case in cases.items():
            program, exact = compiled(case, SIMULATED), first(case.model(*case.args))
            results = program(*case.args), runner(program, *case.args)
            row(name, *(f"{relative_error(first(each), exact):.2%}" for each in results))


if __name__ == "__main__":
    main()
