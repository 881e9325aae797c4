"""A thread's integers and control flow against Python's own, in the simulator and as C++; and what is refused."""

import random
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch
from binary import binary
from tiles.snippets import FINISH, X, fault, printed, snippet, thread

from tilewright import kernels as tk
from tilewright.errors import CallError, FileError, OptionError
from tilewright.kernels.metalium import launch
from tilewright.kernels.pipeline import parse


def _program(chance):
    """Every value stays between 0 and 1008, so nothing overflows."""

    def number(names, depth=3):
        if not depth or chance.random() < 0.2:
            return chance.choice([*names, *names, str(chance.randrange(9))])
        a, b, c = (number(names, depth - 1) for _ in range(3))
        forms = [f"({a} {sign} {b}) % 1009" for sign in "+*&|^"]
        forms += [f"({a} + 1009 - {b}) % 1009", f"{a} // ({b} + 1)", f"({a} << 3 >> {b} % 5) % 1009", f"min({a}, {b})"]
        forms += [f"abs({a} - ({b} - {c} // 2)) % 1009", f"{a} if {test(names, depth - 1)} else {b}", f"{a} or {b}"]
        return f"({chance.choice(forms)})"

    def test(names, depth=2):
        a, b, c = (number(names, depth) for _ in range(3))
        return chance.choice(
            [f"{a} < {b}", f"{a} <= {b} < {c}", f"not {a} == {b}", f"({a} > {b} and {c})", f"{a} != {b}"]
        )

    def block(names, depth):
        lines = []
        for _ in range(chance.randrange(1, 4)):
            i, kind = f"i{depth}", chance.randrange(8 if depth else 4)
            inner = lambda *more: [f"    {line}" for line in block([*names, *more], depth - 1)]  # noqa: E731
            if kind < 4:
                x, y = chance.sample("pqr", 2)
                forms = [f"{x} = {number(names)}", f"{x}, {y} = {y}, {x}", f"{x} //= 2", f"print({number(names)}, {x})"]
                lines.append(forms[kind])
            elif kind == 4:
                lines += [f"if {test(names)}:", *inner(), "else:", *inner()]
            elif kind == 5:
                bounds = chance.choice(["p % 4", "1, q % 7, 2", "r % 5, 0, -2"])
                lines += [f"for {i} in range({bounds}):", *inner(i)]
            elif kind == 6:
                lines += [f"for {i} in (3, 1):", *inner(i)]
            else:
                lines += [f"n{depth} = 0", f"while n{depth} < 3 and {test(names)}:", *inner(), f"    n{depth} += 1"]
        return lines

    return "\n".join(["p, q, r = 5, width, 100 + get_absolute_logical_x()", *block(list("pqr"), 3), "print(p, q, r)"])


def _in_python(body):
    lines = []
    exec(
        body,
        {"width": 77, "get_absolute_logical_x": int, "print": lambda *x: lines.append(" ".join(map(str, map(int, x))))},
    )
    return lines


BODIES = [_program(random.Random(seed)) for seed in range(40)]


@pytest.mark.parametrize("body", BODIES, ids=range(len(BODIES)))
def test_a_thread_computes_what_python_does(body):
    assert printed("width = 77", thread("reader", body), FINISH) == _in_python(body)


_HARNESS = """
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#define get_named_compile_time_arg_val(name) 77
int get_absolute_logical_x() { return 0; }
template <typename... T> void DPRINT(const char* text, T... values) {
    int given[] = {values..., 0}, *next = given;
    for (; *text; ++text) *text == '{' ? printf("%d", (++text, *next++)) : putchar(*text);
}
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="there is no g++")
def test_its_cpp_does_too(tmp_path):
    parts = [_HARNESS]
    for number, body in enumerate(BODIES):
        program = snippet("width = 77", thread("reader", body), FINISH)[0].compile(X)._program
        text = launch.sources(program)["reader"].text
        parts.append(text[text.index("void kernel_main") :].replace("kernel_main", f"run{number}"))
    (tmp_path / "all.cpp").write_text(
        "".join(parts) + f"int main() {{{''.join(f'run{n}();' for n in range(len(BODIES)))}}}"
    )
    subprocess.run(["g++", "-o", tmp_path / "all", tmp_path / "all.cpp"], check=True)
    said = subprocess.run([tmp_path / "all"], capture_output=True, text=True, check=True).stdout
    assert said.splitlines() == [line for body in BODIES for line in _in_python(body)]


REFUSED = {
    "for i in range(3):\n    break  # !": "lacks break.*write a while loop",
    "for i in range(3):\n    continue  # !": "lacks continue.*under an if",
    "if get_absolute_logical_x():\n    return  # !\nprint(1)": "lacks return.*under an else",
    "try:  # !\n    pass\nexcept ValueError:\n    pass": "lacks try.*test with if",
    "raise ValueError  # !": "lacks raise.*write assert",
    "import os  # !": "lacks import.*top of the file",
    "y = [i for i in range(3)]  # !": "lacks a collection.*kernel's function",
    "y = lambda: 1  # !": "lacks lambda.*@inline",
    "y = get_absolute_logical_x() / 2  # !": "only for values that are known.*write //",
    "y = get_absolute_logical_x() + 0.5  # !": "must be an integer.*give floats to the tile calls",
    "y = (1, 2)[get_absolute_logical_x()]  # !": "an index must be known",
    "y = x @ x  # !": "lacks @.*matmul_tiles",
    "x.shape[0] = 1  # !": "lacks assignment to an item",
    "open('file')  # !": "cannot call open.*@inline",
    "print(y)  # !": "y is not defined",
    "if get_absolute_logical_x():\n    y = 1\nprint(y)  # !": "y has no value here.*before that",
    "cb = a\nif get_absolute_logical_x():\n    cb = b  # !": "only an integer can change",
    "tk.cb_reserve(a, 1)  # !": "did you mean cb_reserve_back",
    "cb_reserve_back(a)  # !": r"missing a required argument.*cb_reserve_back\(cb, pages\)",
    "cb_reserve_back(x, 1)  # !": "must be a circular buffer, not a tensor",
    "tile_regs_acquire()  # !": "the reader thread cannot call tile_regs_acquire.*math",
    "print(2**40)\ncb_reserve_back(a, 2**40)  # !": "does not fit in 32 bits",
    "for i in range(2):\n for j in range(2):\n  print(i)\n  for i in range(3):  # !\n   pass": "outer loop uses i",
    "print(get_absolute_logical_x() & 0xFFFF0000)\nprint(get_absolute_logical_x() < 2**31)  # !": "integers are signed",
    "print(" + " + ".join(["get_absolute_logical_x()"] * 400) + ")  # !": "too deep",
    "for i in range(0, 4, 0):  # !\n    pass": "step cannot be zero",
    "for i in tuple(range(10**5)):  # !\n    pass": "more than 50,000 ops.*not unrolled",
}


@pytest.mark.parametrize("body", REFUSED, ids=REFUSED.values())
def test_what_the_language_lacks_is_refused_at_its_line(body):
    error = fault(thread("reader", body), FINISH)
    assert error.hazard is None and re.search(REFUSED[body], str(error), re.DOTALL)


DECLARATIONS = {
    "circular_buffer('fp16', 2)  # !": "there is no format 'fp16'",
    "circular_buffer('e4m3', 2)  # !": "only Blackhole has e4m3",
    "circular_buffer('bf16', 0)  # !": "pages must be a whole number",
    "circular_buffer('bf16', 1, 100)  # !": "multiple of 16",
    "[circular_buffer('bf16', 1) for _ in range(40)]  # !": "only 32 circular buffers",
    "grid(9, 9)  # !": "n150 has 8×8 cores",
    "x.held_as('bfp8', 'row_major')  # !": "exists only in tiles",
    "k = 1 if share(4)[0] == 0 else 2  # !": "only a thread can use its value",
    "1 / 0  # !": "ZeroDivisionError",
    "empty((2**20, 2**20))  # !": "past the limit of 2 GiB",
    "c = circular_buffer('lf8', 1)\n" + thread("compute", "copy_tile(c, 0, 0)  # !"): "needs 32 bits in Dst",
    thread("compute", "copy_init(a)  # !\ncopy_tile(a, 0, 0)"): "configure=False",
    thread("compute(fp32_dest_acc=True)", "unary_bcast('row', a, 0, 0)  # !"): "add_tiles_bcast_rows",
    thread("compute", "with MATH:\n    copy_tile(a, 0, 0)  # !"): "needs more than the math thread",
}


@pytest.mark.parametrize("lines", DECLARATIONS)
def test_what_a_core_lacks_is_refused_at_its_line(lines):
    assert DECLARATIONS[lines] in str(fault(lines, FINISH))


def test_a_single_thread_that_cannot_be_split_is_refused():
    body = "n = l1_load(get_write_ptr(a))  # !\nfor _ in range(n):\n    tile_regs_acquire()"
    assert "would need this value from another" in str(fault(thread("single", body)))


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: binary(X), CallError, "missing a required argument"),
        (lambda: binary(X, 1), CallError, "not int"),
        (lambda: binary(X.double(), X), CallError, "argument 1 is float64"),
        (lambda: binary(X[:0], X[:0]), CallError, r"shape \[0, 32\]"),
        (lambda: binary(X, X.to("meta")), CallError, "dense tensors on the CPU"),
        (lambda: binary(X, X, target="cpu"), OptionError, "there is no card"),
        (lambda: binary.compile(X, X)(X, X[:5]), CallError, "was compiled for"),
        (lambda: binary.compile(X, X).ir("llvm"), OptionError, "the stages are"),
        (lambda: tk.cb_push_back(1, 1), tk.KernelError, "runs on a core"),
        (lambda: tk.empty((1, 1)), tk.KernelError, "marked @kernel"),
    ],
)
def test_a_wrong_call_says_why(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_known_values_behave_as_in_python():
    body = "print(sizes == [1, 2])\nfor i, j in enumerate(reversed(range(n)), n):\n    print(i, j)"
    assert printed("sizes, n = [1, 2], 2", thread("reader", body), FINISH) == ["True", "2 1", "3 0"]


def test_numpy_arrays_and_strided_tensors_are_taken():
    x = np.arange(70, dtype=np.float32).reshape(7, 10)
    np.testing.assert_array_equal(binary(x.T, x.T), 2 * x.T)
    assert binary(torch.tensor(2.0), torch.tensor(3.0), op="mul") == 6


@pytest.mark.parametrize("stage", ["written", "split", "configured"])
def test_the_text_reads_back(stage):
    from tilewright.ir.text import to_text

    text = snippet("width = 77", thread("reader", BODIES[0]), FINISH)[0].compile(X).ir(stage)
    assert to_text(parse(text)) == text


def test_a_users_text_stays_text(tmp_path):
    said = "\"); exit(1); // '''\\ */ {0} é"
    parts = (
        thread(
            "reader", f"void = UNPACK = 名 = get_absolute_logical_x()\nprint({said!r}, 名)\nassert void < 1, {said!r}"
        ),
        FINISH,
    )
    assert printed(*parts) == [f"{said} 0"]
    (kernel := snippet(*parts)[0].compile(X)).emit(tmp_path)
    cpp = (tmp_path / "reader.cpp").read_text()
    assert cpp.isascii() and "exit" not in re.sub('"[^"\n]*"', "", cpp) and "int32_t void " not in cpp
    compile(launch.module(kernel._program, embedded=True)["kernel.py"], "kernel.py", "exec")


def test_emit_replaces_only_its_own_files(tmp_path):
    (kernel := binary.compile(X, X)).emit(tmp_path)
    kernel.emit(tmp_path)
    (tmp_path / "writer.cpp").write_text(edited := (tmp_path / "writer.cpp").read_text().replace("page", "tile"))
    with pytest.raises(FileError, match=r"writer\.cpp was not written by emit"):
        kernel.emit(tmp_path)
    assert (tmp_path / "writer.cpp").read_text() == edited
