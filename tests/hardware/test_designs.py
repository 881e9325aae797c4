"""Whole models: against torch in the simulator, and against the simulator under Verilator."""

import re
import subprocess
import sys
from random import Random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from commands import tilewright
from hardware.eda import CELLS, ROOT, assert_accepted, needs_cells, needs_synthesis, needs_verilator
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw

sys.path.append(str(ROOT / "examples"))
import hardware_models

HARDWARE = {"target": "verilog"}


def pcc(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1]


@needs_verilator
@pytest.mark.parametrize("name", ["llama_layer", "fir", "cnn"])
def test_the_three_run_under_stalls_as_the_simulator_does(name, tmp_path):
    model, args = getattr(hardware_models, name)()
    options = HARDWARE | {"activation_dtype": "bf16", "clock_period": 10}
    result = (program := tw.compile(model, args, **options))(*args)
    assert torch.equal(tw.compile(model, args, **options, device="verilator", stalls=40)(*args), result)
    assert pcc(result, model.bfloat16()(*(each.bfloat16() for each in args)).detach()) >= 0.99
    model.float()
    assert_accepted(program, tmp_path)


@needs_synthesis
@needs_cells
@pytest.mark.sample("fir-gf180")
@pytest.mark.parametrize("cells", CELLS)
@pytest.mark.parametrize("name", ["llama_layer", "fir", "cnn"])
def test_the_three_synthesize_with_no_latch(name, cells):
    options = HARDWARE | {"activation_dtype": "bf16", "clock_period": 10, "liberty": CELLS[cells]}
    facts = tw.compile(*getattr(hardware_models, name)(), **options).report().to_json()
    assert facts["latches"] == 0 and facts["area"] > 0 and facts["delay"] > 0


@needs_synthesis
@needs_cells
@pytest.mark.sample("bf16")
@pytest.mark.parametrize(("name", "areas"), {"f32": (26099, 11676), "f16": (6905, 5263), "bf16": (4587, 4128)}.items())
def test_the_area_is_within_hardfloats(name, areas):
    """Those are Berkeley HardFloat's multiplier and adder, from the same script."""

    def area(function, *shape):
        options = HARDWARE | {"activation_dtype": name, "liberty": CELLS["sky130"]}
        return tw.compile(function, tuple(randn(2, *shape)), **options).report().to_json()["area"]

    assert area(torch.mul, 9) <= areas[0] and area(torch.add, 9) <= areas[1]
    assert name != "bf16" or area(torch.dot, 8) <= (8 * areas[0] + 7 * areas[1]) / 2


def attention(x):
    return F.scaled_dot_product_attention(x, x.flip(-1), x * 2, is_causal=True)


LAYERS = {
    "mlp": lambda: (
        nn.Sequential(nn.Linear(7, 13), nn.GELU(), nn.LayerNorm(13), nn.Linear(13, 3), nn.Softmax(-1)),
        randn(5, 7),
    ),
    "convolution": lambda: (
        nn.Sequential(nn.Conv2d(4, 6, 3, 2, 1, groups=2), nn.BatchNorm2d(6), nn.AvgPool2d(3, 1, 1)).eval(),
        randn(2, 4, 7, 5),
    ),
    "attention": lambda: (attention, randn(2, 2, 5, 6) / 2),
    "moves": lambda: (
        lambda x, y: (torch.cat([x, y.T, x[:, :1] * 2], 1).roll(2, 1), F.pad(x, (1, 2), value=3), x, x),
        randn(3, 4),
        randn(2, 3),
    ),
    "folds": lambda: (
        lambda x: (x.amax(1), x.amin(0), (x / 2).prod(1), x.var(1), (x > 0).any(0), (x > 0).sum(1), x.argmax(1)),
        randn(3, 7),
    ),
    "formula": lambda: (lambda a, b, c: (a * b - c * a + b, torch.where(a > b, a.abs().sqrt(), -c) / 3), *randn(3, 11)),
    "integers": lambda: (
        lambda a, b: ((a * b - 3).maximum(a), a.float() / 8, a >= b),
        *torch.randint(-9, 9, (2, 6), dtype=torch.int16),
    ),
    "lookups": lambda: (lambda x: (x[..., [3, 1, 1]], F.interpolate(x, size=13, mode="linear")), randn(2, 3, 8)),
    "functions": lambda: (lambda x: (x.sin(), F.softplus(x), F.mish(x)), randn(20)),
    "recurrent": lambda: (nn.GRU(3, 4), randn(3, 1, 3)),
}


@pytest.mark.parametrize("format", ["f32", "q8.16", "q24"])
@pytest.mark.parametrize("name", LAYERS)
def test_the_simulator_matches_torch(name, format):
    model, *args = LAYERS[name]()
    options = {
        "activation_dtype": format,
        "units": Random(name + format).choice([None, 1, 3, 8]),
        "calibration": [args],
    }
    tolerance = 1e-5 if format == "f32" else 2e-3
    with torch.no_grad():
        assert_close(
            tw.compile(model, args, **HARDWARE, **options)(*args), model(*args), atol=tolerance, rtol=tolerance
        )


@needs_verilator
@pytest.mark.sample("mlp-1", "convolution-2", "moves-0", "folds-1", "formula-2", "lookups-2")
@pytest.mark.parametrize("setup", range(3))
@pytest.mark.parametrize("name", LAYERS)
def test_verilator_matches_the_simulator_and_the_count_of_cycles(name, setup, tmp_path):
    model, *args = LAYERS[name]()
    setups = [
        {"activation_dtype": "e5m4", "structure": "loops", "units": 1},
        {"activation_dtype": "bf16", "weight_dtype": "q2.6", "units": 3, "clock_period": 12, "rom_bits": 0},
        {"activation_dtype": "q6.8", "units": 8, "clock_period": 7, "rom_bits": 64},
    ]
    program = tw.compile(model, args, **HARDWARE, **setups[setup])
    assert_accepted(program, tmp_path)
    assert_close(
        tw.compile(model, args, **HARDWARE, **setups[setup], device="verilator")(*args),
        program(*args),
        atol=0,
        rtol=0,
        equal_nan=True,
    )
    hardware = tw.compile(model, args, **HARDWARE, **setups[setup], device="verilator", stalls=0)._artifact.hardware()
    cycles = hardware.verilated(hardware.encode(hardware.typical_inputs(1)))[1]
    assert cycles == program.report().to_json()["cycles"] + 1  # the bench takes one to raise valid


@needs_verilator
def test_the_emitted_bench_passes_and_fails_a_wrong_design(tmp_path):
    layer = nn.ModuleDict({'a"b */': nn.Linear(6, 5)})
    program = tw.compile(
        lambda module, tb_clock: {"wire": layer['a"b */'](module) + tb_clock},
        (randn(3, 6), randn(3, 5)),
        **HARDWARE,
        units=2,
        rom_bits=0,
    )
    program.emit(tmp_path / "net.sv")
    command = re.search(r"\$ (verilator .*)", (tmp_path / "net_tb.sv").read_text())[1].replace(
        "--binary", "--binary -j 2 -CFLAGS -O0"
    )
    assert "PASS: 3 items" in subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True).stdout
    (weights := tmp_path / "weights_response.hex").write_text("0\n" + weights.read_text().partition("\n")[2])
    done = subprocess.run("obj_dir/Vnet_tb", cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "FAIL" in done.stdout
    with pytest.raises(tw.Error, match="has been edited"):
        program.emit(tmp_path / "net.sv")


def test_a_small_kernel_is_a_datapath_with_flat_ports():
    def design(**options):
        program = tw.compile(lambda x, y: (x * y).sum(-1), tuple(randn(2, 100, 3)), **HARDWARE, **options)
        return program.ir("verilog").rpartition("\nmodule")[2], program.report().to_json()

    text, facts = design()
    assert "clock" not in text and "[31:0] y_2" in text and (facts["items"], facts["cycles"]) == (100, 1)
    slow, quick = (design(clock_period=period)[1] for period in (20, 7))
    assert 1 < slow["cycles"] < quick["cycles"] and quick["interval"] == 1


def test_more_units_take_fewer_cycles():
    cycles = [
        tw.compile(nn.Linear(64, 32), randn(64), **HARDWARE, units=n).report().to_json()["cycles"] for n in (1, 8)
    ]
    assert cycles[0] > 64 * 32 and cycles[1] < cycles[0] / 5


def test_each_stage_prints():
    program = tw.compile(
        nn.Sequential(nn.Linear(4, 4), nn.SiLU()), randn(2, 4), **HARDWARE, activation_dtype="bf16", weight_dtype="e4m3"
    )
    real, formats = program.ir("real"), program.ir("formats")
    assert real.count('"real.kernel"') == real.count('"real.fold"') == real.count('"real.function"') == 1
    assert "number<e4m3>" in formats and "polynomials" in formats and "number<" not in real


def test_saturations_are_counted_where_they_happen():
    model = nn.Sequential(nn.ReLU(), nn.Linear(4, 2, bias=False))
    nn.init.constant_(model[1].weight, 1.5)
    x = torch.tensor([[3.0] * 4, [0.25] * 4, [100, 0, 0, 0]])
    program = tw.compile(model, x, **HARDWARE, activation_dtype="q4.4", calibration=[x])
    assert program(x)[:, 0].tolist() == [7.9375, 1.5, 7.9375]
    assert {each["name"]: each["count"] for each in program.report().to_json()["saturations"]} == {
        "input": 1,
        "layer_1_sum": 4,
    }


def test_it_follows_the_weights_and_is_saved_with_its_ranges(tmp_path):
    model, x = nn.Linear(5, 3), randn(9, 5)
    program = tw.compile(model, x, **HARDWARE, activation_dtype="q16", calibration=[x, randn(30, 5)])
    before = program.ir("verilog")
    model.weight.data.mul_(-40)
    assert_close(program(x), model(x).detach(), atol=0.05, rtol=0)
    program.save(tmp_path / "m.tw")
    assert torch.equal(tw.load(tmp_path / "m.tw")(x), program(x)) and program.ir("verilog") != before


MASK = torch.tensor([False, False, True, False])
WITHIN_A_FORMULA = {
    "a long mean": (lambda x: x.mean(-1), torch.rand(2, 256), "q16"),
    "scaled pixels": (lambda x: (x.float() - 128) / 128, torch.tensor([0, 100, 200, 255], dtype=torch.uint8), "q16"),
    "a large constant": (lambda x: x * 3000, torch.tensor([4, -9]) / 4096, "q4.12"),
    "a large result": (lambda x: (x.abs() + x * x) * 1e6, randn(9), "q16"),
    **{
        f"a mask of {n}": (lambda x, n=n: x.masked_fill(MASK, n).softmax(-1), randn(3, 4), "q16")
        for n in (-1e4, -1e9, -torch.inf)
    },
    "an added mask": (lambda x: (x + MASK * -1e9).softmax(-1), randn(3, 4), "q16"),
    "a mask within": (lambda x: x.masked_fill(MASK, -torch.inf).exp(), -torch.rand(3, 4), "q16"),
    "a row that is all masked": (
        lambda x: x.masked_fill(MASK[:, None], torch.finfo().min).softmax(-1),
        randn(4, 4),
        "f16",
    ),
    "a narrow peak": (lambda x: (-((x - 1492.5) ** 2)).exp(), torch.tensor([1492.5, 1493]), "f32"),
    "a subnormal factor": (lambda x: x[0] @ x[1], torch.tensor([[3 * 2.0**-24, 0, 0, 0], [1365, 1, 1, 1]]), "f16"),
}


@pytest.mark.parametrize("name", WITHIN_A_FORMULA)
def test_a_value_within_a_formula_has_a_range_of_its_own(name):
    function, x, format = WITHIN_A_FORMULA[name]
    program, expected = tw.compile(function, x, **HARDWARE, activation_dtype=format, calibration=[x]), function(x)
    assert_close(program(x), expected, atol=2e-3 * expected.abs().max(), rtol=0)


def test_calibration_follows_a_models_state():
    model, x = nn.Module(), torch.ones(6)
    model.register_buffer("total", torch.zeros(6))
    model.forward = lambda x: model.total.mul_(0.9).add_(x) + 0
    program = tw.compile(model, x, **HARDWARE, activation_dtype="q16", calibration=[x] * 9)
    assert_close([program(x)[0].item() for _ in range(4)], [1.0, 1.9, 2.71, 3.439], atol=2e-3, rtol=0)


def test_the_summary_gives_each_error_its_own_name():
    x = torch.tensor([1, 1, 1, 1.25])  # in halves, only the last is wrong
    report = tw.compile(torch.relu, x, **HARDWARE, activation_dtype="q3.1", calibration=[x]).report()
    assert f"rms {0.25 / x.norm():.1e}, largest {0.25 / 1.25:.1e}," in str(report)


def test_a_float_that_overflows_is_counted():
    program = tw.compile(torch.exp, x := torch.tensor([1.0, 20]), **HARDWARE, activation_dtype="f16", calibration=[x])
    assert program.report().to_json()["saturations"] == [{"name": "map", "format": "f16", "count": 1}]


class Sorts(nn.Module):
    def forward(self, x):
        return x.sort().values


@pytest.mark.parametrize(
    ("model", "x", "options", "words"),
    [
        (nn.Sequential(nn.ReLU(), Sorts()), randn(99), {}, r"has no hardware form at 1 \(.*test_designs.py"),
        (
            nn.Sequential(nn.Embedding(4, 4)),
            torch.tensor([1]),
            {},
            "a lookup by an index that is data has no hardware form at 0",
        ),
        (lambda x: x**x, randn(3), {}, "of two variables has no hardware form"),
        (nn.Linear(300, 300), randn(300), {"structure": "datapath"}, 'limit is 4,096\n.*structure="loops"'),
        (lambda x: x @ x, randn(900, 900), {}, "the limit is .*\n.*shorter"),
        (lambda x: x * x, randn(3), {"clock_period": 1}, "needs a clock_period of about"),
        (torch.exp, randn(3), {"activation_dtype": "q16"}, "has no bound\n.*give calibration"),
        (torch.exp, randn(3), {"activation_dtype": "e1m3"}, "2 to 11 bits of exponent"),
        (torch.exp, randn(3).double(), {}, "exp has at most 24 bits"),
        (nn.Linear(3, 3), randn(3), {"weight_dtype": {"nowhere": "f16"}}, "matches no op"),
        (torch.exp, randn(3), {"calibration": [torch.full((3,), torch.nan)]}, "NaN or infinity"),
    ],
)
def test_what_cannot_be_built_is_refused_with_its_cause(model, x, options, words):
    with pytest.raises(tw.Error, match=words):
        tw.compile(model, x, **HARDWARE, **options)


def test_a_missing_tool_says_how_to_get_it(monkeypatch):
    monkeypatch.setenv("PATH", "")
    program = tw.compile(torch.neg, x := randn(3), **HARDWARE, device="verilator", liberty="cells.lib")
    with pytest.raises(tw.Error, match="conda-forge verilator"):
        program(x)
    with pytest.raises(tw.Error, match="conda-forge yosys"):
        program.report()


@needs_synthesis
@needs_cells
def test_the_command_plots_error_against_area(tmp_path):
    tw.compile(lambda x: x * x, randn(50)).save(tmp_path / "m.tw")
    np.save(tmp_path / "x.npy", np.linspace(-1, 1, 50, dtype=np.float32))
    flags = f"--target verilog --formats e4m3,q2.6 --liberty {CELLS['sky130']} --calibration {tmp_path}/x.npy"
    status, out, said = tilewright(f"report {tmp_path}/m.tw {flags} --html {tmp_path}/page.html")
    assert not status and out.count("area:") == 2, said
    assert (tmp_path / "page.html").read_text().count("<circle") == 2
