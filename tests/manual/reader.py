"""Does what a page says, in the current folder. The rules are in docs/contributing.md."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import traceback
from pathlib import Path

import pytest
from commands import Outcome, tilewright
from manual.pages import examples

from tilewright.targets.tenstorrent.mock.environment import interpreter, mock_environment

# The last of a repeated flag counts, and the page's own must still parse.
_CUT_SHORT = {
    "bench": ["--rounds", "1", "--peers", "eager"],
    "tune": ["--budget", "0.1s"],
    "learn": ["--budget", "0", "--imitate", "2"],
}


def _process(command, **keywords):
    ended = subprocess.run(command, capture_output=True, text=True, check=False, **keywords)
    return Outcome(ended.returncode, ended.stdout, ended.stderr)


def _command(words, stdin):
    if words[0] == "tilewright":
        return tilewright([*words[1:], *_CUT_SHORT.get(words[1], [])], stdin)
    # Anything else, such as pip or make, would change the machine that runs the tests.
    assert words[0] == "cc" or words[0].startswith("./"), f"{words[0]} is not run: mark the block <!-- not run: WHY -->"
    if words[0] == "cc" and not shutil.which("cc"):
        pytest.skip("needs cc")
    return _process(words, input=stdin)


def _pipeline(line):
    """The outcome of its last command, or of the first that fails."""
    outcome = Outcome(0, "", "")
    for is_pipe, words in itertools.groupby(shlex.split(line, comments=True), lambda word: word == "|"):
        if not is_pipe and outcome.status == 0:
            outcome = _command(list(words), outcome.out)
    return outcome


def _sh(block, _namespace):
    for line in block.text.replace("\\\n", " ").splitlines():
        if line.startswith("tilewright check") and "TTNN_PYTHON" not in os.environ:
            continue
        stated, outcome = re.search(r"#.*exits with (\d+)", line), _pipeline(line)
        # A command that cannot find its file exits with 1 as well.
        is_expected = outcome.status == (int(stated[1]) if stated else 0) and "there is no file" not in outcome.err
        assert is_expected, f"{line}\nexited with {outcome.status}:\n{outcome.out}{outcome.err}"


def _console(block, _namespace):
    line, _, shown = block.text.removeprefix("$ ").partition("\n")
    outcome = _pipeline(line)
    assert shown in outcome.out + outcome.err, f"{line}\nprinted:\n{outcome.out}{outcome.err}"


def _python(block, namespace):
    # A kernel is compiled from its source, so each block needs a file.
    (file := Path(block.file or f"line_{block.line}.py").resolve()).write_text(block.text)
    if not re.search(r"^import .*\bttnn\b", block.text, re.MULTILINE):
        exec(compile(block.text, file, "exec"), namespace)
    elif "TTNN_PYTHON" in os.environ:
        with mock_environment("wormhole_b0") as environment:
            outcome = _process([interpreter(), file], env=environment)
        assert outcome.status == 0, outcome.err[-3000:]


_RUNNERS = {"python": _python, "sh": _sh, "console": _console}


def first_failure(page):
    """Its place and its cause, or None. Later blocks may build on earlier ones, so they are not tried."""
    namespace = {"__name__": "__main__"}
    for block in examples(page):
        try:
            if block.file:
                Path(block.file).write_text(block.text)
            if run := _RUNNERS.get(block.language):
                run(block, namespace)
        except Exception:
            return f"{page.name}:{block.line}: {traceback.format_exc()}"
    return None
