"""Runs the RUN lines of the .mlir files here, as lit would but in this process.

A line is a pipeline of `tilewright` and `filecheck`. `%s` is the file, `not` expects the status 1, and `2>&1` pipes
standard error too.
"""

import io
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
from commands import tilewright
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options
from stages import PASSES

FILES = sorted(Path(__file__).parent.glob("*.mlir"))
RUNS = [(path, line) for path in FILES for line in re.findall(r"// RUN: (.*)", path.read_text())]


def run_line(path, line):
    text = ""
    for command in line.split(" | "):
        words = [str(path) if word == "%s" else word for word in shlex.split(command)]
        expected, merged = int(words[0] == "not"), words[-1] == "2>&1"
        program, *arguments = words[expected : len(words) - merged]
        if program == "filecheck":
            with mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode()))):
                status, err = Matcher.from_opts(parse_argv_options([program, *arguments])).run(), text
        else:
            assert program == "tilewright"
            status, out, err = tilewright(arguments, text)
            text = out + err * merged
        assert status == expected, f"{command}\n{err}"


@pytest.mark.parametrize(("path", "line"), RUNS, ids=[path.stem for path, _ in RUNS])
def test_run_line(path, line):
    run_line(path, line)


def test_each_pass_has_a_file_and_each_file_a_run_line():
    assert {name.replace("-", "_") for name in PASSES} <= {path.stem for path in FILES}
    assert {path for path, _ in RUNS} == set(FILES)


@pytest.mark.parametrize("name", PASSES)
def test_a_file_fails_without_its_pass(name):
    path, line = next(each for each in RUNS if each[0].stem == name.replace("-", "_"))
    with pytest.raises(AssertionError, match=r"^filecheck"):
        run_line(path, line.replace(f" --{name} ", " "))
