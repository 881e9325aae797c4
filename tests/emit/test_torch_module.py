"""`--emit torch`: the module agrees with native code, stands alone, passes ruff, and takes no code from a name."""

import ast
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from frontends.mlir.mutations import SEEDS
from oracle import run_emitted

import tilewright as tw
from tilewright.cli.tensors import seeded
from tilewright.graph.to_torch.layout import WIDTH, statement

HOSTILE = [
    "x): pass\\0Aimport os #",
    "\\22\\22\\22; raise SystemExit; \\22\\22\\22",
    "__import__('os').abort()",
    *("class", "None", "self", "torch", "F", "int", "divide", "match", "l", "_", "0", " ", "\\C3\\A9", "a" * 500),
]
_WIDE = range(30)
PROGRAMS = SEEDS | {
    "constants": f"""
        func.func @main(%unused: tensor<2xui32>) -> (tensor<32xf64>, tensor<100xi32>, tensor<20000xi32>) {{
          %0 = stablehlo.constant dense<{[n / 7 for n in range(32)]}> : tensor<32xf64>
          %1 = stablehlo.constant dense<{list(range(100))}> : tensor<100xi32>
          %2 = stablehlo.constant dense<{list(range(20000))}> : tensor<20000xi32>
          %3 = stablehlo.constant dense<{list(range(20001))}> : tensor<20001xi32>
          return %0, %1, %2 : tensor<32xf64>, tensor<100xi32>, tensor<20000xi32>
        }}""",
    "nothing": "func.func @main() { return }",
    "wide_loop": f"""
        !t = tensor<i32>
        func.func @main(%x: !t) -> !t {{
          %end = stablehlo.constant dense<40> : !t
          %r:30 = stablehlo.while({", ".join(f"%s{n} = %x" for n in _WIDE)}) : {", ".join("!t" for _ in _WIDE)}
          cond {{
            %0 = stablehlo.compare LT, %s0, %end : (!t, !t) -> tensor<i1>
            stablehlo.return %0 : tensor<i1>
          }} do {{
            %0 = stablehlo.add %s29, %end : !t
            stablehlo.return %0, {", ".join(f"%s{n}" for n in _WIDE[:-1])} : {", ".join("!t" for _ in _WIDE)}
          }}
          return %r#1 : !t
        }}""",
    "unused_branch_result": """
        !t = tensor<2xui16>
        func.func @main(%x: !t, %p: tensor<i1>) -> !t {
          %0:2 = "stablehlo.if"(%p) ({
            %1 = stablehlo.not %x : !t
            stablehlo.return %1, %x : !t, !t
          }, {
            stablehlo.return %x, %x : !t, !t
          }) : (tensor<i1>) -> (!t, !t)
          return %0#0 : !t
        }""",
    "names": "!t = tensor<2xi32>\n"
    + f'func.func @"{HOSTILE[0]}"('
    + ", ".join(f'%a{n}: !t {{ttir.name = "{name}"}}' for n, name in enumerate(HOSTILE))
    + ") -> !t {\n%v0 = stablehlo.divide %a0, %a0 : !t\n"
    + "".join(
        f'%w{n} = stablehlo.add %v{n}, %a{n} : !t loc("{name}")\n%v{n + 1} = stablehlo.add %w{n}, %w{n} : !t\n'
        for n, name in enumerate(HOSTILE)
    )
    + f"return %v{len(HOSTILE)} : !t\n}}",
}


@cache
def compiled(name):
    program = tw.compile(PROGRAMS[name])
    return program, program.ir("torch")


def assert_agree(program, source, inputs):
    copies = [each.copy() for each in inputs]
    results, expected = program(*inputs), run_emitted(source, copies)
    results = results if isinstance(results, tuple) else [results]
    for actual, wanted in zip([*results, *inputs], [*expected, *copies], strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(actual.astype(np.float64), wanted.astype(np.float64), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", PROGRAMS)
def test_agrees_with_native_code(name):
    program, source = compiled(name)
    assert_agree(program, source, seeded(program))


@pytest.mark.parametrize("which", [-1, 0, 1, 7])
def test_each_branch_within_a_loop(which):
    assert_agree(*compiled("hlo_control"), [np.arange(3, dtype=np.float32), np.array(which, np.int32)])


@pytest.mark.parametrize("rules", ["--isolated", f"--config={Path(__file__).parents[2] / 'pyproject.toml'}"])
def test_passes_ruff(tmp_path, rules):
    for name in PROGRAMS:
        (tmp_path / f"{name}.py").write_text(compiled(name)[1])
    command = [sys.executable, "-m", "ruff", "check", "--no-cache", rules, "."]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_imports_only_torch_and_the_standard_library():
    nodes = [node for name in PROGRAMS for node in ast.walk(ast.parse(compiled(name)[1]))]
    imported = {alias.name for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) for alias in node.names}
    assert imported == {"base64", "torch", "torch.nn.functional"}


def test_names_stay_text():
    tree = ast.parse(compiled("names")[1])
    assert [type(node) for node in tree.body] == [ast.Expr, ast.Import, ast.FunctionDef, ast.ClassDef]
    (forward,) = tree.body[-1].body
    assert len(forward.args.args) == 1 + len(HOSTILE)
    assert {type(node) for node in forward.body} == {ast.Assign, ast.Return}
    assert {ast.unparse(node.func) for node in ast.walk(forward) if isinstance(node, ast.Call)} == {"divide"}


def test_it_reads_like_the_model():
    assert compiled("ttir_mlp")[1].splitlines()[-8:] == [
        "class Model(torch.nn.Module):",
        "    def forward(",
        "        self,",
        "        x,  # float32[2, 4]",
        "        fc1_weight,  # float32[4, 3]",
        "    ):",
        "        constant = torch.tensor([0.5, -1.0, 0.25], dtype=torch.float32)",
        "        return torch.relu(x @ fc1_weight + constant).softmax(1)",
    ]


def test_a_long_name_keeps_its_last_words():
    source = tw.compile(SEEDS["ttir_mlp"].replace("fc1.weight", "encoder." * 9 + "fc1.weight")).ir("torch")
    assert f" {'encoder_' * 4}fc1_weight,  #" in source


def test_a_torch_model_takes_its_weights_as_arguments():
    model, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    arrays = [each.detach().numpy() for each in (x, model.weight, model.bias)]
    (result,) = run_emitted(tw.compile(model, (x,)).ir("torch"), arrays)
    np.testing.assert_allclose(result, model(x).detach(), atol=1e-6)


@pytest.mark.parametrize(
    "form",
    ["f({0}, {0}, k={0})", "f({0}, {0}, {0}).g(1)", "({0} + {0} - {0}).g(-1)", "{0}, {0}, {0}", "[{0}, {0}, {0}]"],
)
@pytest.mark.parametrize("name", ["x", "x" * 45, f"g({'x' * 45}, {'y' * 45}, {'z' * 45})"])
def test_layout_fits_and_keeps_the_meaning(form, name):
    lines = statement(0, "result = ", form.format(name))
    assert max(map(len, lines)) <= WIDTH
    assert ast.dump(ast.parse("\n".join(lines))) == ast.dump(ast.parse(f"result = {form.format(name)}"))
