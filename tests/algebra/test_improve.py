"""``tilewright improve``, judged by MPFR on points of the test's own."""

import ctypes
import json
import shutil
import subprocess

import numpy as np
import pytest
from algebra.mpfr import bits_between, cores_in, mean_errors
from commands import tilewright

CORES = {
    "rewriting": "(FPCore (x) (- (sqrt (+ x 4)) (sqrt x)))",
    "a library's function": "(FPCore (x) :precision binary32 (/ (log (+ 1 (* 3 x))) x))",
    "a series": "(FPCore (x) :pre (< -1 x 1) (- (sinh x) x))",
    "a series at infinity": "(FPCore (x) :pre (> x 2) (- (* x (log (+ 1 (/ 1 x)))) 1))",
    "branches": "(FPCore (p q) (let ([root (sqrt (+ (* p p) q))]) (- root p)))",
    "a specification": "(FPCore (x) :pre (< 0 x 1e-3) :spec (sin x) (- x (/ x 6)))",
}
SMALL = "(FPCore (x) :pre (< -1 x 1) (- (exp x) 1))"


def improve(text, flags="", status=0):
    outcome = tilewright(f"improve - --jobs 1 {flags}", text)
    assert outcome.status == status, outcome.err
    return outcome


def points_for(core, count):
    patterns = np.random.default_rng(1).bytes(count * len(core.variables) * core.kind().itemsize)
    rows = np.frombuffer(patterns, core.kind).reshape(count, -1)
    return [dict(zip(core.variables, row, strict=True)) for row in rows if np.isfinite(row).all()]


@pytest.mark.parametrize("case", CORES)
def test_a_core_keeps_its_bits_and_is_told_how_many(case):
    [record], [original] = json.loads(improve(CORES[case], "--json").out), cores_in(CORES[case])
    before, after, count = mean_errors(original, next(cores_in(record["text"])), points_for(original, 1200))
    assert count > 200 and before > 5 and after < 1
    assert record["error"]["bits"] == {"before": pytest.approx(before, abs=4), "after": pytest.approx(after, abs=0.4)}
    assert record["error"]["uniform"]["after"] < 1.5 and record["stopped"]


def test_an_accurate_core_is_printed_as_it_was():
    printed = improve('(FPCore f (x y) :name "Sum" :cite (someone) (+ x y))').out
    assert printed.endswith('(FPCore f (x y)\n  :name "Sum"\n  :cite (someone)\n  (+ x y))\n')
    assert "cost: 1 -> 1" in printed and "accurate already" in printed


def test_a_python_expression_is_a_core():
    printed = tilewright(["improve", "math.exp(rate) - 1", "--pre", "abs(rate) < 1", "--precision", "binary32"]).out
    assert ":precision binary32" in printed and "(expm1 rate))" in printed


def test_the_same_seed_gives_the_same_result_in_any_number_of_processes():
    text = CORES["branches"] + CORES["a series"]
    printed = improve(text, "--seed 5 --time-limit 10m").out
    assert (
        printed == tilewright("improve - --seed 5 --time-limit 10m --jobs 2", text).out != improve(text, "--seed 6").out
    )


AWKWARD = """(FPCore (int np x.y) :name "*/ \\"\\"\\" \\\\
 printf" :precision %s (let* ([t (- (sqrt (+ (* int int) np)) int)]) (if (< 0 x.y 9) (* t t) (fmin (round t) -1/3))))"""


@pytest.mark.parametrize("precision", ["binary64", "binary32"])
@pytest.mark.parametrize("language", ["python", "c"])
def test_printed_code_is_as_accurate_as_it_says(language, precision, tmp_path):
    [record] = json.loads(improve(text := AWKWARD % precision, f"--emit {language} --json --time-limit 8s").out)
    [core], namespace = cores_in(text), {}
    if language == "python":
        exec(f"import numpy as np\n{record['text']}", namespace)
    else:
        if not shutil.which("cc"):
            pytest.skip("needs a C compiler")
        command = f"cc -Wall -Werror -ffp-contract=off -shared -include math.h -o {tmp_path}/f.so -xc - -lm"
        subprocess.run(command.split(), input=record["text"], text=True, check=True)
        namespace["printf"] = function = ctypes.CDLL(tmp_path / "f.so").improved_printf
        function.restype, function.argtypes = (kind := np.ctypeslib.as_ctypes_type(core.kind)), [kind] * 3
    truths = [(point, true) for point in points_for(core, 600) if not np.isnan(true := core.true_value(point))]
    found = [bits_between(core.kind(namespace["printf"](*point.values())), true) for point, true in truths]
    assert np.mean(found) == pytest.approx(record["error"]["bits"]["after"], abs=1) and np.mean(found) < 2


@pytest.mark.parametrize(
    ("core", "words"),
    [
        ("(FPCore (x) (while (< x 1) ([x x (+ x 1)]) x))", ":2:13: error: while is a loop"),
        ("(FPCore (x) :pre (< 1 x 0) x)", ":2:1: error: this core has no point that meets its precondition"),
        ("(FPCore (x) :pre (> (sin x) 2) x)", "has no point that meets"),
        ("(FPCore (x) (sqrt (- -1 (fabs x))))", "gives a finite real number"),
        ("(FPCore (x) (+ x y))", ":2:18: error: y is not a variable"),
        ("(FPCore (x) (frob x))", "frob is not an operator"),
        ("(FPCore (x) (sqrt x x))", "takes 1 arguments, not 2"),
        ("(FPCore (x) :precision posit16 x)", "the precision must be one of"),
        ("(FPCore (x) (! :precision binary32 (+ x 1)))", "one precision throughout"),
        ("(FPCore ((x 3)) x)", "only plain names"),
        ("(FPCore (x) (< x 1))", "gives true or false"),
        ("(FPCore (x) (+ x 1e99999))", "beyond the limit"),
        ("(FPCore (x) (+ x 1)", ":2:1: error: this bracket is not closed"),
        ("(FPCore (x) " + "(sin " * 250 + "x" + ")" * 251, "nested beyond the limit of 200"),
        ("(FPCore (x) (+ " + " ".join(f"(sin (+ x {n}))" for n in range(120)) + "))", "beyond the limit of 300"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_core_gets_a_diagnostic_and_the_others_are_done(core, words):
    _, out, err = improve(f"(FPCore (a) a)\n{core}\n(FPCore (b) b)", status=1)
    assert words in err and [each.body for each in cores_in(out)] == ["a", "b"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_an_editor_saves_it_is_read(encoding, tmp_path):
    (path := tmp_path / "my cores.fpcore").write_bytes(f"; é\r\n{SMALL}\r\n".encode(encoding))
    assert "(expm1 x)" in tilewright(["improve", str(path)]).out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["absent.fpcore"], "cannot read absent.fpcore"), (["x ^ 2"], "a power is written **"), (["-"], "has no core")],
)
def test_a_bad_source_is_refused(arguments, words):
    status, _, err = tilewright(["improve", *arguments])
    assert status == 1 and words in err


def test_a_limit_gives_the_best_so_far():
    [record] = json.loads(improve(CORES["branches"], "--time-limit 0.001s --json").out)
    assert (
        "limit on time" in record["stopped"] and record["error"]["bits"]["after"] <= record["error"]["bits"]["before"]
    )
    assert "(expm1 x)" in improve(SMALL, "--node-limit 5").out


def test_a_users_rule_is_used_or_named():
    core, rule = "(FPCore (x) :pre (< 200 x 1e6) (/ (tgamma (+ x 1)) (tgamma x)))", "gamma(a + 1) / gamma(a) == a"
    assert next(cores_in(improve(core, f"--rules '{rule}'").out)).body == "x"
    assert "`a - b == b - a` is unsound" in improve(SMALL, "--rules 'a - b == b - a'", status=1).err


def test_the_page_has_a_plot_for_each_input_and_keeps_a_name_as_text(tmp_path):
    improve('(FPCore (<b> y) :name "<script>" (- (+ <b> y) y))', f"--html {tmp_path}/errors.html")
    page = (tmp_path / "errors.html").read_text()
    assert page.count("<svg") == 4 and "<script>" not in page and "&lt;b&gt;" in page and "nan" not in page
