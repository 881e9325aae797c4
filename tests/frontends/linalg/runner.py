"""The oracle: upstream lowers a text to loops and to LLVM, and ``mlir-runner`` runs it."""

import math
import platform
import re
import shlex
import shutil
import subprocess
import tempfile

import ml_dtypes
import numpy as np
import pytest
from frontends.linalg.functions import DTYPES, joined, spec, together

import tilewright as tw

needs_upstream = pytest.mark.skipif(not shutil.which("mlir-runner-22"), reason="needs Debian's mlir-22-tools")
_LIBRARY = "/usr/lib/llvm-22/lib/libmlir_c_runner_utils.so.22.1"
_BUFFERIZE = "bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map"
_BUFFERIZE += " allow-return-allocs-from-loops"
_PASSES = f"""
--transform-interpreter --convert-elementwise-to-linalg --empty-tensor-to-alloc-tensor
"--one-shot-bufferize={_BUFFERIZE}"
--convert-linalg-to-loops --scf-forall-to-for --memref-expand --expand-strided-metadata --lower-affine
--convert-math-to-funcs --convert-scf-to-cf --convert-math-to-llvm --convert-math-to-libm --convert-arith-to-llvm
--convert-to-llvm --reconcile-unrealized-casts
"""
# These ops have no lowering to loops, but upstream can spell them in others.
_DECOMPOSITIONS = """
transform.named_sequence @__transform_main(%root: !transform.any_op) {
  %s = transform.structured.match ops{["linalg.softmax"]} in %root : (!transform.any_op) -> !transform.any_op
  %t = transform.structured.decompose_interface %s : (!transform.any_op) -> !transform.any_op
  %p = transform.structured.match ops{["linalg.pack"]} in %root : (!transform.any_op) -> !transform.op<"linalg.pack">
  transform.foreach %p : !transform.op<"linalg.pack"> {
  ^bb0(%one: !transform.op<"linalg.pack">):
    %q:3 = transform.structured.lower_pack %one : (!transform.op<"linalg.pack">)
      -> (!transform.op<"tensor.pad">, !transform.op<"tensor.expand_shape">, !transform.op<"linalg.transpose">)
  }
  %u = transform.structured.match ops{["linalg.unpack"]} in %root
    : (!transform.any_op) -> !transform.op<"linalg.unpack">
  transform.foreach %u : !transform.op<"linalg.unpack"> {
  ^bb0(%one: !transform.op<"linalg.unpack">):
    %v:4 = transform.structured.lower_unpack %one : (!transform.op<"linalg.unpack">)
      -> (!transform.op<"tensor.empty">, !transform.op<"linalg.transpose">, !transform.op<"tensor.collapse_shape">,
          !transform.op<"tensor.extract_slice">)
  }
  transform.yield
}
"""
_SCRIPT = re.compile(r"^  transform\.named_sequence.*?^  }$", re.MULTILINE | re.DOTALL)
#: The flags with which upstream prints a text again.
FORMS = {"written": None, "printed": ["--mlir-print-debuginfo"], "generic": ["--mlir-print-op-generic"]}


def mlir_opt(text, *flags):
    done = subprocess.run(["mlir-opt-22", *flags, "-"], input=text, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[:3000]
    return done.stdout


def signature(text, name="@main"):
    """The types that a function takes, and those that it gives."""
    head = re.search(rf"func\.func (?:public )?{name}\((.*?)\) -> (\(.*?\)|\S+)", text)
    type = r"tensor<\w*>|\b(?:index|b?f\d+|i\d+)\b"
    return [re.findall(type, re.sub(r"\{.*?\}|%\w+", "", side)) for side in head.groups()]


def _bytes(type):
    shape, element = spec(type)
    return math.prod(shape) * DTYPES[element].itemsize


def _driver(takes, gives):
    """Reads the arguments from its input, and writes the results to its output, as plain bytes."""
    lines = ["%in = arith.constant 0 : i32", "%out = arith.constant 1 : i32"]

    def buffer(name, type):
        memref = type.replace("tensor", "memref") if "<" in type else f"memref<{type}>"
        lines.append(f"%m{name} = memref.alloc() : {memref}")
        return memref

    def transfer(name, type, memref, call, file):
        lines.append(f"%p{name} = memref.extract_aligned_pointer_as_index %m{name} : {memref} -> index")
        lines.append(f"%n{name} = arith.constant {_bytes(type)} : index")
        lines.append(f"%d{name} = func.call @{call}({file}, %p{name}, %n{name}) : (i32, index, index) -> index")

    for name, type in ((f"a{n}", type) for n, type in enumerate(takes)):
        transfer(name, type, memref := buffer(name, type), "read", "%in")
        as_tensor = f"bufferization.to_tensor %m{name} restrict writable : {memref} to {type}"
        lines.append(f"%{name} = " + (as_tensor if "<" in type else f"memref.load %m{name}[] : {memref}"))
    results, arguments = joined(f"%r{n}" for n in range(len(gives))), joined(f"%a{n}" for n in range(len(takes)))
    lines.append(f"{results} = func.call @main({arguments}) : ({joined(takes)}) -> ({joined(gives)})")
    for name, type in ((f"r{n}", type) for n, type in enumerate(gives)):
        memref = buffer(name, type)
        copy = f"bufferization.materialize_in_destination %{name} in writable %m{name} : ({type}, {memref}) -> ()"
        lines.append(copy if "<" in type else f"memref.store %{name}, %m{name}[] : {memref}")
        transfer(name, type, memref, "write", "%out")
    declared = "".join(f"func.func private @{name}(i32, index, index) -> index\n" for name in ("read", "write"))
    return declared + "\n".join(["func.func @driver() {", *lines, "return", "}"])


def run_upstream(text, inputs, passes=_PASSES):
    takes, gives = signature(text)
    if text.startswith("builtin.module"):
        text = text[text.index("\n") : text.rindex("}")]
    whole = f"module attributes {{transform.with_named_sequence}} {{\n{text}{_driver(takes, gives)}{_DECOMPOSITIONS}}}"
    lowered = _SCRIPT.sub("", mlir_opt(whole, *shlex.split(passes)))
    with tempfile.NamedTemporaryFile("w") as module, tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out:
        print(lowered, file=module, flush=True)
        given.write(b"".join(np.asarray(x).tobytes() for x in inputs))
        given.seek(0)
        command = [
            "mlir-runner-22",
            module.name,
            "-e",
            "driver",
            "-entry-point-result=void",
            *["--mattr=-avx512bf16"] * (platform.machine() == "x86_64"),  # that conversion flushes denormals
            f"-shared-libs={_LIBRARY}",
        ]
        done = subprocess.run(command, stdin=given, stdout=out, stderr=subprocess.PIPE, text=True, timeout=300)
        assert done.returncode == 0, done.stderr[:3000]
        out.seek(0)
        return [_array(out.read(_bytes(type)), *spec(type)) for type in gives]


def _array(data, shape, element):
    flat = np.frombuffer(data, np.uint8) % 2 == 1 if element == "i1" else np.frombuffer(data, DTYPES[element])
    return flat.reshape(shape)


def run_ours(text, inputs):
    results = tw.compile(text)(*inputs)
    return [np.asarray(each) for each in (results if isinstance(results, tuple | list) else [results])]


def assert_same(ours, theirs, ulps=0, signed_zeros=False):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if ours.dtype.kind in "iub":
        np.testing.assert_array_equal(ours, theirs)
        return
    limits = ml_dtypes.finfo(ours.dtype)
    with np.errstate(invalid="ignore"):
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
    step = float(limits.smallest_subnormal)
    np.testing.assert_allclose(ours, theirs, rtol=ulps * float(limits.eps), atol=ulps * step)
    if signed_zeros:
        np.testing.assert_array_equal(np.signbit(ours[theirs == 0]), np.signbit(theirs[theirs == 0]))


def differences(functions, form="written", change=lambda text: text):
    """What differs, for each function whose results are not upstream's. ``change`` edits the text that we compile."""
    text, inputs = together(functions)
    theirs = iter(run_upstream(text, inputs))
    ours = iter(run_ours(change(mlir_opt(text, *FORMS[form]) if FORMS[form] else text), inputs))
    found = {}
    for function in functions:
        for result in function.results:
            try:
                assert_same(next(ours), next(theirs), function.ulps, function.signed_zeros)
            except AssertionError as error:
                found.setdefault(function.name, f"{result}: {error}\n{function.text()}")
    return found


def assert_match_upstream(functions, form="written"):
    found = differences(functions, form)
    assert not found, f"{joined(found)} differ. The first, at {next(iter(found.values()))}"
