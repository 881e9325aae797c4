"""A schedule is printed, edited and passed back. Whatever its constraints allow gives the right values."""

import random
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from commands import tilewright
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.frontends.mlir.schedules import read_schedules
from tilewright.ir.text import parse_ttir, to_text
from tilewright.loops.knobs import choices_of, transforms, with_values
from tilewright.targets.cpu.machine import machine_for
from tilewright.targets.cpu.pipeline import Recipe
from tilewright.targets.cpu.target import CPUS


class Residual(nn.Linear):
    def forward(self, x):
        return F.gelu(super().forward(x)) + x


MODELS = {
    "linear": lambda: (Residual(150, 150), randn(37, 150)),
    "convolution": lambda: (nn.Conv2d(20, 70, 3, 2, 1), randn(2, 20, 11, 9)),
    "depthwise": lambda: (nn.Conv2d(40, 40, 3, padding=1, groups=40), randn(1, 40, 9, 19)),
    "attention": lambda: (F.scaled_dot_product_attention, *randn(3, 1, 2, 53, 36)),
    "norm": lambda: (nn.LayerNorm(70), randn(33, 70)),
}


def at_random(sequence, rng):
    while True:
        point = {name: rng.choice(choices) for name, choices in choices_of(sequence).items()}
        try:
            list(transforms(sequence, point))
        except tw.Error:
            continue
        return to_text(with_values(sequence, point))


@pytest.mark.parametrize("name", MODELS)
def test_any_point_that_keeps_the_constraints_is_right(name, request):
    model, *args = MODELS[name]()
    default = tw.compile(model, args)
    sequences, codes = read_schedules(default.ir("schedule"), "printed").values(), {default._artifact.image.code}
    for seed in range(rounds := 40 if request.config.getoption("--whole") else 3):
        program = tw.compile(model, args, schedule="".join(at_random(each, random.Random(seed)) for each in sequences))
        assert_close(program(*args), model(*args).detach())
        codes.add(program._artifact.image.code)
    assert len(codes) > rounds / 2 + 1


@pytest.mark.parametrize("cpu", CPUS)
def test_each_models_defaults_keep_their_constraints(cpu):
    layers = nn.Conv2d(3, 200, 5), nn.Flatten(2), nn.Linear(16, 1100), nn.Linear(1100, 7), nn.Softmax(1)
    ttir = tw.compile(nn.Sequential(*layers), randn(1, 3, 8, 8)).ir("ttir")
    sequences = read_schedules(
        Recipe(machine_for(cpu), winograd=True).text(parse_ttir(ttir), "schedule"), "printed"
    ).values()
    assert all(list(transforms(sequence)) for sequence in sequences)


@pytest.fixture(scope="module")
def linear():
    torch.manual_seed(0)
    model, x = MODELS["linear"]()
    return model, x, tw.compile(model, x).ir("schedule")


def with_knob(text, name, value):
    return re.sub(rf'(name = "{name}", value = )\d+', rf"\g<1>{value}", text)


def test_what_is_printed_gives_the_same_code_back(linear):
    model, x, text = linear
    assert tw.compile(model, x, schedule=text).ir("asm") == tw.compile(model, x).ir("asm")


def test_a_knob_changes_how_the_weights_are_packed(linear):
    model, x, text = linear
    program = tw.compile(model, x, schedule=with_knob(text, "vectors", 1))
    assert f"tilewright.panel = {machine_for(None).vector_bytes // 4} " in program.ir("fused")
    assert_close(program(x), model(x).detach())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it(linear, tmp_path, encoding):
    model, x, text = linear
    edited = with_knob(text, "rows", 3).replace("schedule.parallelize", "// schedule.tile é\n\tschedule.parallelize")
    (path := tmp_path / "my schedule.mlir").write_bytes(edited.replace("\n", "\r\n").encode(encoding))
    assert '"rows", value = 3' in tw.compile(model, x, schedule=path).ir("schedule")


def test_a_saved_program_keeps_its_schedule(linear, tmp_path):
    model, x, text = linear
    (path := tmp_path / "s.mlir").write_text(with_knob(text, "rows", 3))
    tw.compile(model, x, schedule=path).save(tmp_path / "m.tw")
    path.unlink()
    assert '"rows", value = 3' in tw.load(tmp_path / "m.tw").ir("schedule")


def test_a_broken_constraint_is_named_with_its_line(linear, tmp_path):
    model, x, text = linear
    (path := tmp_path / "s.mlir").write_text(with_knob(text, "rows", 40))
    with pytest.raises(tw.Error, match=r"s.mlir:\d+:\d+: error: schedule.constraint rows \* vectors .* rows = 40") as e:
        tw.compile(model, x, schedule=path)
    assert "vector registers" in e.value.reason
    assert "rows * vectors" in text.splitlines()[e.value.line - 1]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('factor = "rows"', 'factor = "tall"', "schedule.unroll uses tall, which nothing before it defines"),
        ('factor = "rows"', 'factor = "rows // 0"', "divides by zero"),
        ('factor = "rows"', 'factor = "rows +"', "cannot read the formula"),
        ('factor = "rows"', "factor = \"__import__('os').getpid()\"", "not arithmetic"),
        ('factor = "rows"', 'factor = "2 ** 99"', "not arithmetic"),
        ('factor = "rows"', "factor = 100000", "copies of the body"),
        ('factor = "rows"', "factor = 1" + "0" * 30, "too large"),
        ('factor = "rows"', "factor = [1, 2]", "takes a number"),
        ('factor = "rows"', "times = 2", "has no setting times"),
        (', factor = "rows"', "", "needs its factor"),
        ('name = "block"', 'name = "rows"', "defines rows a second time"),
        ("schedule.flush_denormals", "schedule.fuse", "schedule.fuse"),
        ("schedule.pack stage = 0", "schedule.pack stage = 1", "right operand is packed"),
        ('"[0 + (innermost <= 0), innermost]"', "[0, 0]", "each of the 2 shared loops once"),
        ('{fingerprint = "', '{fingerprint = "0', "which this program does not have"),
        ('{fingerprint = "', '{name = "', "needs the fingerprint"),
        ("schedule.", "// ", "has no schedule.sequence"),
    ],
)
def test_a_wrong_edit_is_refused(linear, old, new, reason):
    model, x, text = linear
    assert old in text
    with pytest.raises(tw.Error, match=reason):
        tw.compile(model, x, schedule=text.replace(old, new))


def test_a_sequence_for_a_missing_kernel_warns_where_others_apply(linear):
    model, x, text = linear
    sequences = "".join(map(to_text, read_schedules(text, "printed").values()))
    strays = sequences.replace('{fingerprint = "', '{fingerprint = "0')
    with pytest.warns(UserWarning, match="does not have the kernels 0"):
        program = tw.compile(model, x, schedule=sequences + strays)
    assert_close(program(x), model(x), rtol=1e-4, atol=1e-4)


def test_a_schedule_of_the_first_release_still_applies():
    formats = Path(__file__).parent.parent / "tune" / "formats"
    status, out, err = tilewright(f"compile {formats}/product.mlir --schedule {formats}/schedule.mlir --emit schedule")
    assert status == 0, err
    assert '"rows", value = 3' in out


def test_a_width_that_regroups_the_kernels():
    """At its default width, the second product's packing is a stage of the first product's kernel."""
    chain, args = (lambda q, x, w: q @ (x @ w)), (randn(20, 40), randn(40, 30), randn(30, 64))
    *earlier, last = map(to_text, read_schedules(tw.compile(chain, args).ir("schedule"), "printed").values())
    narrow = tw.compile(chain, args, schedule="".join([*earlier, with_knob(last, "vectors", 1)]))
    both = tw.compile(chain, args, schedule=with_knob(narrow.ir("schedule"), "vectors", 1))
    assert set(re.findall(r'"vectors", value = (\d+)', both.ir("schedule"))) == {"1"}
    assert_close([narrow(*args), both(*args)], [chain(*args)] * 2, rtol=1e-4, atol=1e-4)


def test_under_torch_compile_a_schedule_need_not_fit_every_graph(linear):
    model, x, text = linear
    with torch.no_grad():
        assert_close(torch.compile(model, backend="tilewright", options={"schedule": text})(x[:9]), model(x[:9]))
