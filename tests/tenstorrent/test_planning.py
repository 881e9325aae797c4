"""Policies, caps and layouts, as a user asks for them."""

import itertools
import re

import pytest
import torch
from commands import tilewright
from tenstorrent.calibration import scattered
from tenstorrent.crowds import SHAPES, crowded
from torch import nn

import tilewright as tw
from tilewright.ir.chips import BOARDS
from tilewright.ir.functions import entries
from tilewright.targets.tenstorrent.heap import Heap
from tilewright.targets.tenstorrent.memory.fit import fit
from tilewright.targets.tenstorrent.memory.optimal import solve
from tilewright.targets.tenstorrent.memory.policies import HEURISTICS
from tilewright.targets.tenstorrent.memory.read import graph_of


def facts(model, *args, **options):
    return tw.compile(model, args, **{"target": "n150"} | options).report().to_json()


def places(report, op):
    return [each["place"] for each in report["ops"] if each["op"] == f"ttnn.{op}"]


def meta(*shape):
    return torch.empty(shape, device="meta")


def mlp(width=512):
    with torch.device("meta"):
        return nn.ModuleDict({"up": nn.Linear(width, width), "act": nn.Tanh(), "down": nn.Linear(width, width)})


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = mlp()

    def forward(self, x):
        return self.mlp.down(self.mlp.act(self.mlp.up(x))).softmax(-1)


def fork(x):
    y = x.exp()
    return y.tanh() * y.erf()


def graph(text):
    card = tw.compile(text, target="n150", policy="dram")._artifact
    return graph_of(entries(card.unplanned.module)[0], card.options)


def test_the_heap_takes_the_highest_space_that_fits_and_joins_holes():
    heap = Heap()
    starts = [heap.take(size) for size in (64, 32, 32, 32, 32)]
    heap.free(starts[0], 64), heap.free(starts[3], 32)
    assert heap.take(32) == 0 and heap.take(64) == 192
    heap.free(starts[1], 32), heap.free(starts[2], 32)
    assert heap.take(128) == 32
    heap.free(192, 64), heap.free(starts[4], 32)
    assert heap.depth == 160


@pytest.mark.parametrize(
    ("policy", "place"), [("dram", "dram"), ("greedy", "dram"), ("breadth-first", "l1"), ("auto", "l1")]
)
def test_who_keeps_a_fork_in_l1(policy, place):
    report = facts(fork, meta(256, 256), policy=policy)
    assert places(report, "exp") == [place]
    assert places(report, "tanh") == ["dram" if policy == "dram" else "l1"]


def test_dram_bytes_counts_each_read_and_write_and_no_weight():
    """Each of five tensors is written once, and only the fork is read twice."""
    assert facts(fork, meta(256, 256), policy="dram")["dram_bytes"] == 11 * 256 * 256 * 2
    assert facts(mlp().up, meta(64, 512), policy="dram")["dram_bytes"] == 4 * 64 * 512 * 2
    assert facts(fork, meta(256, 256))["dram_bytes"] == 0


def test_greedy_computes_the_hungrier_operand_first():
    """A result is a fifth of L1 and the wide tensor three fifths, so only one order keeps all of them there."""
    report = facts(lambda x, y: x.tanh() + y.sum(0), meta(8192, 1024), meta(3, 8192, 1024), policy="greedy")
    ops = [each["op"] for each in report["ops"]]
    assert ops.index("ttnn.sum") < ops.index("ttnn.tanh") and report["dram_bytes"] == 0


def test_auto_shards_a_chain():
    report = facts(Layers(), meta(2048, 512))
    assert len({*places(report, "tanh"), places(report, "linear")[0]}) == 1
    assert "sharded" in places(report, "tanh")[0]


def test_a_tensor_too_large_for_l1_goes_to_dram_and_says_why():
    report = facts(fork, meta(8192, 8192))
    assert places(report, "exp") == ["dram"] and "it needs 2,097,152 bytes a core" in report["spills"][0]["why"]


def test_a_tensor_that_waits_long_is_copied_out():
    """Two tensors of the second loop fill L1, and the one that is kept has by then been read many times."""

    def model(x, w):
        kept = x.exp()
        for _ in range(40):
            x = x.tanh() + kept
        y = x @ w
        for _ in range(40):
            y = y.neg() + 1
        return y @ w.mT + kept

    report = facts(model, meta(8192, 1024), meta(1024, 2304))
    copied = [report["ops"][each["op"]] for each in report["spills"] if each["copied"]]
    assert places(report, "exp") != ["dram"] and [8192, 1024] in [each["shape"] for each in copied]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_auto_is_never_slower_and_all_keep_to_the_cap(shape, seed):
    report = facts(crowded(seed, shape=shape), l1_cap=0.8)
    assert set(report["policies"]) == set(HEURISTICS)
    for each in report["policies"].values():
        assert report["estimated_seconds"] <= each["estimated_seconds"] + 1e-12
        assert each["l1_peak_bytes"] <= report["l1_limit_bytes"] == int(0.8 * report["l1_capacity_bytes"])


def test_a_cap_in_bytes_also_shrinks_scratch():
    free, capped = (facts(Layers(), meta(2048, 512), l1_cap=cap) for cap in (None, 150_000))
    assert capped["l1_peak_bytes"] <= 150_000 < free["l1_peak_bytes"] and not capped["notes"]


def test_a_cap_that_an_op_cannot_keep_is_noted():
    assert "l1_cap" in facts(Layers(), meta(2048, 512), l1_cap=2048)["notes"][0]


@pytest.mark.parametrize("seed", range(3))
def test_the_solver_s_bound_holds_against_every_plan_of_a_small_graph(seed):
    small = graph(crowded(seed, ops=5, shape="fork"))
    best, bound = solve(small, 30)
    orders = [[]]
    for _ in small.ops:
        ready = ((order, n) for order in orders for n in range(len(small.ops)) if n not in order)
        orders = [[*order, n] for order, n in ready if set(small.ops[n].inputs) <= set(order)]
    choices = itertools.product(orders, itertools.product(*(op.places for op in small.ops)))
    least = min(fit(small, tw.Plan(order, dict(enumerate(each)))).seconds for order, each in choices)
    assert bound <= best.seconds <= least + 1e-8


def test_optimal_says_when_it_has_a_proof_and_when_it_ran_out_of_time():
    assert "proved" in facts(fork, meta(256, 256), policy="optimal")["notes"][0]
    with pytest.warns(UserWarning, match="ran out of time"):
        report = facts(crowded(1, ops=80), policy="optimal", solver_seconds=0.001)
    assert "ran out of time" in report["notes"][0]
    assert report["estimated_seconds"] <= report["policies"]["auto"]["estimated_seconds"] + 1e-12


def test_optimal_names_its_extra(monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "ortools.sat.python", None)
    with pytest.raises(tw.Error, match=r"\[optimal\]"):
        facts(fork, meta(32, 32), policy="optimal")


def test_a_policy_of_one_s_own(tmp_path):
    def only_tanh(graph):
        return tw.Plan(range(len(graph.ops)), {n: "l1" for n, op in enumerate(graph.ops) if op.name == "ttnn.tanh"})

    program = tw.compile(fork, (x := torch.randn(64, 64),), target="n150", device="sim", policy=only_tanh)
    report = program.report().to_json()
    assert (report["policy"], places(report, "tanh"), places(report, "erf")) == ("only_tanh", ["l1"], ["dram"])
    with pytest.warns(UserWarning, match="holds no code"):
        program.save(tmp_path / "fork.tw")
    assert torch.equal(tw.load(tmp_path / "fork.tw")(x), program(x))


@pytest.mark.parametrize("seed", range(12))
def test_whatever_a_policy_asks_for_is_made_to_fit(seed):
    report = facts(crowded(seed, ops=40), policy=scattered(seed), l1_cap=0.7)
    assert report["l1_peak_bytes"] <= report["l1_limit_bytes"]


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (lambda n: None, "must return a tilewright.Plan"),
        (lambda n: tw.Plan(None), "must return a tilewright.Plan"),
        (lambda n: tw.Plan(range(n), spills={0: [1]}), "must return a tilewright.Plan"),
        (lambda n: tw.Plan(range(n - 1)), "each number from 0"),
        (lambda n: tw.Plan(range(n)[::-1]), "before its input"),
        (lambda n: tw.Plan(range(n), {n: "l1"}), "names op"),
        (lambda n: tw.Plan(range(n), {0: "sram"}), "the place 'sram'"),
    ],
)
def test_a_wrong_plan_is_refused(plan, message):
    with pytest.raises(tw.Error, match=message):
        facts(fork, meta(32, 32), policy=lambda graph: plan(len(graph.ops)))


@pytest.mark.parametrize("policy", [*HEURISTICS, "optimal"])
@pytest.mark.parametrize(
    ("layout", "place"),
    [
        ("dram", "dram"),
        ("L1", "l1"),
        ("height_sharded:16", "height_sharded:16"),
        ("width_sharded", "width_sharded:16"),
        ("block_sharded:4x2", "block_sharded:4x2"),
    ],
)
def test_a_layout_by_name_holds_under_every_policy(policy, layout, place):
    report = facts(Layers(), meta(512, 512), layouts={"mlp.up": layout}, policy=policy)
    assert place in [each["place"] for each in report["ops"] if each["path"] == "mlp.up" and "layouts" in each["why"]]


def test_the_last_name_that_matches_counts():
    report = facts(Layers(), meta(512, 512), layouts={"mlp": "dram", "tanh": "l1"})
    assert (places(report, "linear"), places(report, "tanh")) == (["dram", "dram"], ["l1"])


def test_a_path_leaves_out_what_only_converts_its_tensors():
    """The image is too large for L1, and goes to the convolution in rows, which cannot be sharded."""
    model = nn.Sequential(nn.Conv2d(3, 32, 3, 8, device="meta"), nn.Tanh())
    report = facts(model, meta(1, 3, 512, 512), layouts={"0": "height_sharded"}, trace=True)
    assert [each["op"] for each in report["ops"] if "layouts" in each["why"]] == ["ttnn.conv2d"]


def test_under_torch_compile_a_name_may_be_for_another_graph():
    def model(x):
        x = x.relu()
        torch._dynamo.graph_break()
        return x.tanh()

    options = {"target": "n150", "device": "sim", "layouts": {"relu": "l1"}}
    with pytest.warns(UserWarning, match="in one graph"):
        torch.compile(model, backend="tilewright", options=options)(torch.randn(32, 32))


def test_a_chip_that_is_too_small_for_an_op():
    chip = BOARDS["n150"].to_json() | {"name": "tiny", "rows": 1, "columns": 1, "l1_bytes": 60_000}
    report = facts(lambda x: nn.functional.pad(x, (1, 1)).softmax(-1), meta(64, 1024), target=chip)
    assert not report["fits"] and "bytes of L1 by itself" in report["notes"][0]


def test_an_impossible_layout_names_the_op_and_the_bytes():
    with pytest.raises(
        tw.Error, match=r"ttnn.tanh at mlp\.act .*needs 2,097,152 bytes a core, and 1,3\d\d,\d+ are free"
    ):
        facts(Layers(), meta(2048, 512), layouts={"mlp.act": "height_sharded:1"})
    with pytest.raises(tw.Error, match="n150 has 8x8 cores"):
        facts(Layers(), meta(2048, 512), layouts={"mlp.act": "block_sharded:9x9"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layouts": {"mlp.upp": "l1"}}, "try mlp.up"),
        ({"layouts": {"mlp": "sharded"}}, "a layout is dram, l1"),
        ({"layouts": {"mlp": "block_sharded:0x2"}}, "a layout is"),
        ({"layouts": "l1"}, "takes a dict"),
        ({"policy": "best"}, "one of auto, dram"),
        *(({"l1_cap": each}, "l1_cap must be") for each in (0, -1, 95, "half", True, 10**400, float("nan"))),
        ({"solver_seconds": 0}, "a time above 0"),
        ({"trace": "yes"}, "trace must be"),
        ({"policy": "dram", "target": "cpu"}, "is for a card"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(tw.Error, match=re.escape(message)):
        facts(Layers(), meta(32, 512), **options)


def test_a_saved_program_keeps_its_plan(tmp_path):
    options = {"policy": "greedy", "l1_cap": 0.5, "layouts": {"erf": "height_sharded"}, "trace": True}
    program = tw.compile(fork, (torch.randn(64, 64),), target="p150", **options)
    program.save(tmp_path / "fork.tw")
    assert tw.load(tmp_path / "fork.tw").ir("python") == program.ir("python")


def test_the_flags(tmp_path):
    (tmp_path / "crowd.mlir").write_text(crowded(0))
    line = (
        f"compile {tmp_path}/crowd.mlir --target n150 --policy dram --l1-cap 0.9 --layouts op3=l1 --trace --emit python"
    )
    text = tilewright(line).out
    assert text.count("memory_config=L1") == 1 and "execute_trace" in text
