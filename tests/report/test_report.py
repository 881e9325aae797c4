"""The report as data and as text, with and without a card's profile."""

import gzip
import json

import pytest
import torch
import transformers
from commands import report, tilewright
from tenstorrent.crowds import crowded
from torch import nn

import tilewright as tw

HEADINGS = "OP CODE,DEVICE ID,ATTRIBUTES,DEVICE KERNEL DURATION [ns]"
CALL = ['Matmul,0,"{a; b, c}",{}000', "UnaryDeviceOperation,0,,2000", "MatmulDeviceOperation,0,,3000"]


@pytest.fixture(scope="module")
def program():
    return tw.compile(
        nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)), (torch.randn(32, 64),), target="n150"
    )


def profile(calls=1):
    rows = [each.replace("{}", str(10 + number)) for number in range(calls) for each in CALL]
    return "\n".join([HEADINGS, "TilizeDeviceOperation,0,,500", "start,,,", *rows, "Matmul,1,,99"]) + "\n"


def measured(program, path):
    return [
        round(op["measured_seconds"] * 1e6) for op in program.report(path).to_json()["ops"] if "measured_seconds" in op
    ]


def test_the_parts_add_up():
    model = lambda x: (x.exp().flip(0) @ x.mT).softmax(-1)  # noqa: E731
    facts = tw.compile(model, (torch.randn(64, 96),), target="p150", policy="dram").report().to_json()
    assert json.loads(json.dumps(facts)) == facts
    assert sum(op["estimated_seconds"] for op in facts["ops"]) == pytest.approx(facts["estimated_seconds"])
    assert sum(facts["seconds_by_bound"].values()) == pytest.approx(facts["estimated_seconds"])
    assert sum(op["dram_bytes"] for op in facts["ops"]) == facts["dram_bytes"] > 0
    (on_host,) = (op for op in facts["ops"] if op["runs_on"] == "host")
    assert (on_host["op"], on_host["why"], facts["host_ops"]) == ("ttir.reverse", "ttnn has no such op", 1)


@pytest.mark.parametrize("seed", range(4))
def test_no_two_buffers_of_the_map_overlap(seed):
    facts = tw.compile(crowded(seed), target="n150").report().to_json()
    for number, a in enumerate(buffers := facts["l1_buffers"]):
        assert 0 <= a["address"] < a["address"] + a["bytes"] <= facts["l1_capacity_bytes"]
        for b in buffers[:number]:
            together = a["start_seconds"] < b["end_seconds"] and b["start_seconds"] < a["end_seconds"]
            assert not (
                together and a["address"] < b["address"] + b["bytes"] and b["address"] < a["address"] + a["bytes"]
            )


@pytest.mark.parametrize(
    ("rows", "options", "bound"),
    [(4096, {}, "compute"), (32, {}, "dram"), (32, {"weight_dtype": "bfp4", "math_fidelity": "lofi"}, "dram")],
)
def test_a_product_is_estimated_near_its_roofline(rows, options, bound):
    """From the board's published peaks: 16 cycles a phase of a tile on 64 cores at 1 GHz, and 288 GB/s."""
    with torch.device("meta"):
        facts = (
            tw.compile(nn.Linear(8192, 8192), (torch.empty(rows, 8192),), target="n150", **options).report().to_json()
        )
    (op,) = (each for each in facts["ops"] if each["op"] == "ttnn.linear")
    roofline = rows * 8192**2 / 32**3 * 64 / 64e9 if bound == "compute" else facts["weight_bytes"] / 288e9
    assert op["bound"] in (bound, "noc") and roofline <= op["estimated_seconds"] <= 3 * roofline


def test_traces_shorten_the_gaps():
    plain, traced = (tw.compile(crowded(0), target="n150", trace=each).report().to_json() for each in (False, True))
    assert traced["seconds_by_bound"]["dispatch"] < plain["seconds_by_bound"]["dispatch"] / 5


def test_a_model_of_8b_parameters_needs_no_weights_and_may_not_fit(tmp_path):
    """With fewer layers, and wider, so that it exports quickly."""
    sizes = {"hidden_size": 16384, "intermediate_size": 57344, "num_attention_heads": 128, "num_hidden_layers": 2}
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"], **sizes).save_pretrained(tmp_path)
    facts = report(f"report hf:{tmp_path} --target p150")
    assert facts["fits"] and facts["weight_bytes"] > 16e9
    status, out, err = tilewright(f"report hf:{tmp_path}")
    assert status == 1 and out.startswith("Does not fit n150") and "bfp8" in err


def test_the_command(tmp_path):
    (tmp_path / "crowd.mlir").write_text(crowded(1))
    status, out, _ = tilewright(f"report {tmp_path}/crowd.mlir --html {tmp_path}/page.html")
    assert status == 0 and all(each in out for each in ("estimated", "breadth-first", "auto *", "Spilled to DRAM"))
    assert (tmp_path / "page.html").read_text().startswith("<!doctype html>")
    assert {"dram_bytes", "l1_peak_bytes", "estimated_seconds", "device_ops", "host_ops"} <= set(
        report(f"report {tmp_path}/crowd.mlir")
    )
    assert tilewright(f"report {tmp_path}/crowd.mlir --target cpu").status == 2
    assert "cannot write" in tilewright(f"report {tmp_path}/crowd.mlir --html {tmp_path}/no/page.html").err


def test_a_program_with_nothing_on_the_card():
    made = tw.compile(lambda x: x + 1, (torch.arange(4),), target="n150").report()
    assert made.to_json()["device_ops"] == made.to_json()["l1_peak_bytes"] == 0 and "64-bit" in str(made)


def test_a_name_does_not_steer_the_terminal():
    model = nn.Sequential()
    model.add_module("a\x1b[2Jb", nn.Tanh())
    text = str(tw.compile(model, (torch.randn(4, 4),), target="n150").report())
    assert "\x1b" not in text and "a\\x1b[2Jb" in text


def test_the_last_call_of_a_profile_stands_beside_the_estimate(program, tmp_path):
    (tmp_path / "ops.csv").write_text(profile(calls=3))
    assert measured(program, tmp_path / "ops.csv") == [12, 2, 3]
    assert "3 of 3 kernels found: measured 17.0 µs" in str(program.report(tmp_path / "ops.csv"))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: ("sep=;\n" + text.replace(",", ";").replace("000\n", ".000\n")).encode(),
        lambda text: text.replace(",10000", ',"10,000"').replace(",2000", ", 2000.0 ").encode() + b"\n\n,,,\n",
        lambda text: gzip.compress(text.encode()),
        *(
            lambda text, spell=spell: text.replace(HEADINGS, spell(HEADINGS)).encode()
            for spell in (
                str.title,
                lambda line: line.lower().replace(" ", "_"),
                lambda line: line.replace(" ", ""),
                lambda line: line.replace(" ", " \u00a0").replace(",", " , "),
                lambda line: '"' + line.replace(",", '","').replace(" [ns]", "\n(ns)") + '"',
            )
        ),
    ],
)
def test_a_profile_as_people_save_it(program, tmp_path, saved):
    (tmp_path / "ops.csv").write_bytes(saved(profile()))
    assert measured(program, tmp_path / "ops.csv") == [10, 2, 3]


def test_a_profile_of_another_program_is_noted(program, tmp_path):
    (tmp_path / "ops.csv").write_text(f"{HEADINGS}\nSoftmaxDeviceOperation,0,,100\n")
    assert "another program" in program.report(tmp_path / "ops.csv").to_json()["notes"][0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "cannot read the profile"),
        (b"", "needs the columns"),
        (b"\x1f\x8b\x08 cut short", "cannot read the profile"),
        (HEADINGS.encode(), "no kernel with a duration"),
        (f"{HEADINGS}\nMatmul,0,,soon".encode(), "ops.csv:2: .* 'soon'"),
    ],
)
def test_a_bad_profile(program, tmp_path, data, message):
    if data is not None:
        (tmp_path / "ops.csv").write_bytes(data)
    with pytest.raises(tw.Error, match=message):
        program.report(tmp_path / "ops.csv")


def test_a_report_is_for_a_card():
    with pytest.raises(tw.Error, match="is for a card"):
        tw.compile(torch.relu, (torch.randn(2),)).report()
