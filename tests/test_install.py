"""The package works away from the checkout, with no torch and no C compiler."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tilewright as tw

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def sources(tmp_path):
    """A copy, since a build writes into its source tree."""
    copy = tmp_path / "sources"
    shutil.copytree(ROOT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def wheel(sources):
    run(sys.executable, "-m", "build", "--wheel", sources)
    return next((sources / "dist").glob("*.whl"))


def git_url(sources):
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        run("git", *command, cwd=sources)
    return f"git+{sources.as_uri()}"


@pytest.mark.sample("git_url")
@pytest.mark.parametrize("package", [wheel, git_url])
def test_installed_package_compiles_and_runs(package, sources, tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 20), torch.nn.GELU()), torch.randn(9, 8)
    tw.compile(model, (x,)).save(tmp_path / "model.tw")
    np.save(tmp_path / "x.npy", x.numpy())
    scripts = tmp_path / "env" / "bin"
    run(sys.executable, "-m", "venv", tmp_path / "env")
    run(scripts / "python", "-m", "pip", "install", "--no-compile", package(sources))
    alone = {"PATH": str(scripts), "TILEWRIGHT_CACHE_DIR": str(tmp_path / "cache")}
    run(scripts / "tilewright", "run", "model.tw", "-i", "x.npy", "-o", "y.npy", cwd=tmp_path, env=alone)
    run(scripts / "tilewright", "report", "model.tw", "--html", "report.html", cwd=tmp_path, env=alone)
    assert "ttnn.linear" in (tmp_path / "report.html").read_text(encoding="utf-8")
    torch.testing.assert_close(torch.from_numpy(np.load(tmp_path / "y.npy")), model(x).detach())
