"""Saved programs: what survives the file, and how a bad file is refused."""

import hashlib
import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from processes import run_python
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.runtime.saved import FORMAT_VERSION

FORMATS = Path(__file__).with_name("formats")
X = np.array([[1, 2, 3], [-1, 0, 2]], np.float32)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tw"


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "linear.tw"
    tw.compile(nn.Linear(3, 40), (X,)).save(path)
    return path.read_bytes()


def assert_refused(path, words=""):
    with pytest.raises(tw.Error, match=f"{re.escape(path.name)}.*{words}"):
        tw.load(path)


def rewrite_manifest(path, change):
    """Alters the manifest and keeps its checksum right."""
    with safetensors.safe_open(path, "numpy") as file:
        manifest = json.loads(file.metadata()["tilewright.manifest"])
    change(manifest)
    text = json.dumps(manifest)
    metadata = {"tilewright.manifest": text, "tilewright.sha256": hashlib.sha256(text.encode()).hexdigest()}
    path.write_bytes(safetensors.numpy.save(safetensors.numpy.load_file(path), metadata))


@pytest.mark.parametrize("version", [1, 3])
def test_a_sample_with_state_still_loads(version):
    program = tw.load(FORMATS / f"v{version}.tw")
    for calls in (1, 2):
        result = program(X, scale=2)
        labels, (total, nothing) = result["summary"]
        assert result["y"].tolist() == [[-4, -6], [16, -4]]
        assert (labels.tolist(), total.tolist(), nothing) == ([0, 0], [12 * calls, -10 * calls], None)


def test_a_sample_with_assertions_stores_and_layouts_still_loads():
    program, log = tw.load(FORMATS / "v4.tw"), {}
    assert program(X.copy(), scale=2, log=log)["y"].tolist() == [[-4, -6], [16, -4]]
    assert log["last"].tolist() == [-4, -6]
    for x, words in ((X + np.inf, "must be finite"), (np.asfortranarray(X), "strides")):
        with pytest.raises(tw.Error, match=words):
            program(x, scale=2, log={})


def test_every_version_has_a_sample():
    assert {each.name for each in FORMATS.glob("*.tw")} == {f"v{n + 1}.tw" for n in range(FORMAT_VERSION)}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_loaded_program_gives_the_same_bits(path, dtype, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 17, 3), nn.BatchNorm2d(17), nn.Flatten(), nn.Linear(68, 5)).eval().to(dtype)
    program = tw.compile(model, (x := randn(2, 3, 4, 4, dtype=dtype),))
    program.save(path)
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    loaded = tw.load(str(path), threads=1)
    assert torch.equal(loaded(x), program(x))
    assert (loaded.inputs, loaded.ir("ttir")) == (program.inputs, program.ir("ttir"))


def test_weights_of_every_kind(path):
    weights = [
        torch.tensor(2.5),
        torch.tensor([True, False]),
        randn(3, 2).T,
        torch.arange(2, dtype=torch.int8),
        randn(0),
    ]

    def model(x):
        return [weight * x for weight in weights]

    tw.compile(model, (x := randn(()),)).save(path)
    assert_close(tw.load(path)(x), model(x))


def test_special_constants_survive_the_text(path, monkeypatch):
    def model(x):
        values = torch.nan, torch.inf, -torch.inf, -0.0, 1e-45, 1 / 3, 3.4028234663852886e38
        return (
            torch.stack([x * value for value in values]).view(torch.int32),
            x.double() * (1 / 3),
            x.long() + 2**62 + 1,
        )

    tw.compile(model, (x := torch.ones(2),)).save(path)
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    assert_close(tw.load(path)(x), model(x), rtol=0, atol=0)


def test_the_weights_are_saved_as_they_are_now(path):
    model, x = nn.Linear(3, 40), randn(2, 3)
    program = tw.compile(model, (x,))
    nn.init.normal_(model.weight)
    program.save(path)
    assert_close(tw.load(path)(x), model(x))


def test_state_is_saved_and_each_load_has_its_own(path):
    program = tw.load(FORMATS / "v1.tw")
    once = program(X, scale=2)["summary"][1][0]
    program.save(path)
    for _ in range(2):
        assert tw.load(path)(X, scale=2)["summary"][1][0].tolist() == (2 * once).tolist()


def test_tied_weights_are_saved_once(path):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False))
    model[1].weight = model[0].weight
    tw.compile(model, (torch.arange(3),)).save(path)
    assert len(safetensors.numpy.load_file(path)) == 1


def test_a_program_outlives_its_file_and_may_replace_it(path, content):
    path.write_bytes(content)
    program = tw.load(path)
    path.unlink()
    program.save(path)
    np.testing.assert_array_equal(tw.load(path)(X), program(X))


def test_loading_needs_no_torch(path, monkeypatch):
    model = nn.Linear(3, 40)
    tw.compile(lambda x: model(x).max(1), (X,)).save(path)
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    script = f"""
        import sys
        sys.modules["torch"] = None
        import numpy as np, tilewright as tw
        print(tw.load(sys.argv[1])(np.array({X.tolist()}, np.float32))[0].tolist())
    """
    assert_close(torch.tensor(json.loads(run_python(script, path))), model(torch.from_numpy(X)).amax(1))


def test_a_warm_load_imports_neither_torch_nor_the_compiler(path, content):
    path.write_bytes(content)
    tw.load(path)
    script = "import sys, tilewright as tw; tw.load(sys.argv[1]); print({'torch', 'xdsl'} & set(sys.modules))"
    assert run_python(script, path) == "set()"


def test_a_file_cut_anywhere_is_refused(path, content):
    for length in (*range(16), *range(16, len(content), 7), len(content) - 1):
        path.write_bytes(content[:length])
        assert_refused(path)


@pytest.mark.parametrize("bits", [0x01, 0x20, 0xFF])
def test_a_file_altered_anywhere_is_refused(path, content, bits):
    for offset in range(bits % 3, len(content), 3):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ bits]) + content[offset + 1 :])
        assert_refused(path)


def test_a_file_with_more_at_its_end_is_refused(path, content):
    path.write_bytes(content + b"\0")
    assert_refused(path)


def test_files_that_are_not_programs(path):
    assert_refused(path, "No such file")
    assert_refused(path.parent)
    torch.save({"weight": randn(2)}, path)
    assert_refused(path, "not a saved program")
    safetensors.numpy.save_file({"weight": X}, path)
    assert_refused(path, "not a saved program")


def test_a_rewritten_manifest_loads_if_nothing_changed(path, content):
    path.write_bytes(content)
    rewrite_manifest(path, lambda manifest: None)
    assert tw.load(path)(X).shape == (2, 40)


MISTAKES = {
    "a later version": (lambda manifest: manifest.update(version=FORMAT_VERSION + 1), "newer"),
    "no text": (lambda manifest: manifest.pop("ttir"), "damaged"),
    "cut text": (lambda manifest: manifest.update(ttir=manifest["ttir"][:99]), "damaged"),
    "an unknown option": (lambda manifest: manifest["options"].update(colour="red"), "damaged"),
    "a weight too few": (lambda manifest: manifest["weights"].pop(), "damaged"),
    "a smaller input": (lambda manifest: manifest["signature"]["inputs"][0][1].pop(), "damaged"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_manifest_that_another_tool_got_wrong(path, content, mistake):
    change, words = MISTAKES[mistake]
    path.write_bytes(content)
    rewrite_manifest(path, change)
    assert_refused(path, words)


def test_saving_where_no_file_can_be(path):
    program = tw.load(FORMATS / "v1.tw")
    path.mkdir()
    for target in (path, path / "absent" / "model.tw"):
        with pytest.raises(tw.Error, match=r"cannot save .*model\.tw"):
            program.save(target)
    assert list(path.parent.rglob("*")) == [path]


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
def test_a_failed_save_leaves_the_old_file_whole(path, content):
    path.write_bytes(content)
    script = """
        import resource, sys, tilewright as tw
        program = tw.load(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        try:
            program.save(sys.argv[2])
        except tw.Error as error:
            print(error)
    """
    assert run_python(script, FORMATS / "v1.tw", path).startswith(f"cannot save {path}")
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == content


@pytest.mark.skipif(os.name != "posix", reason="needs links and permissions")
def test_saving_keeps_a_link_and_the_permissions(path):
    path.touch()
    path.chmod(0o640)
    (link := path.with_name("link.tw")).symlink_to(path)
    tw.load(FORMATS / "v1.tw").save(link)
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert tw.load(path).inputs[0].name == "x"


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float16"])
def test_constants_that_are_printed_as_their_bits_are_read_back_whole(dtype, tmp_path):
    torch = pytest.importorskip("torch")
    numbers = [1.4189087803522734e16, 123456792.0, -float("inf"), float("inf"), float("nan"), -0.0, 0.1]
    x = torch.ones(len(numbers), dtype=getattr(torch, dtype))
    table = x.new_tensor(numbers)
    element = {"float64": "f64", "float32": "f32", "bfloat16": "bf16", "float16": "f16"}[dtype]
    type, data = f"tensor<7x{element}>", table.view(torch.uint8).numpy().tobytes().hex()
    program = tw.compile(f"""
        func.func @main(%x: {type}) -> {type} {{
          %c = stablehlo.constant dense<"0x{data}"> : {type}
          %y = stablehlo.multiply %x, %c : {type}
          return %y : {type}
        }}""")
    program.save(tmp_path / "constants.tw")
    for each in tw.compile(program.ir()), tw.load(tmp_path / "constants.tw"):
        each._artifact.image = each._artifact.recipe.compile(each._artifact.module())
        torch.testing.assert_close(each._with_weights(each._source.weights)(x), table, rtol=0, atol=0, equal_nan=True)
