"""`jax.shard_map` against JAX on several devices. What is valid gives JAX's values, or is refused as unsupported."""

import pickle
import subprocess
import sys

import jax
import pytest
from frontends.stablehlo.jax_oracle import assert_close
from meshes import shard_maps
from meshes.shard_maps import COMPILED, REFUSED, X
from tenstorrent.real_ttnn import needs_ttnn

import tilewright as tw
from tilewright.errors import InvalidIRError, UnsupportedError


@pytest.fixture(scope="module")
def from_jax(tmp_path_factory):
    path = tmp_path_factory.mktemp("jax") / "programs"
    subprocess.run([sys.executable, shard_maps.__file__, path], check=True)
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize("name", COMPILED)
def test_values(from_jax, name):
    short, generic, expected = from_jax[name]
    assert_close(jax.tree.leaves((program := tw.compile(short))(X)), expected, 1e-6)
    assert tw.compile(generic).ir().count("ttir.") == program.ir().count("ttir.")


@pytest.mark.parametrize("options", [{"mesh": "4x2"}, {"mesh": 8}, {"target": "n300", "device": "sim"}])
def test_the_shape_of_the_mesh_changes_no_value(from_jax, options):
    text, _, expected = from_jax["columns"]
    assert_close(tw.compile(text, **options)(X), expected, 1e-6)


@needs_ttnn
def test_a_card_runs_its_own_collectives(from_jax, n300):
    program = tw.compile(from_jax["row"][0], target="n300")
    assert all(f"ttnn.{each}(" in program.ir("python") for each in ("all_reduce", "all_gather", "reduce_scatter"))
    assert program._artifact.check(n300) is None


@pytest.mark.parametrize("name", [*REFUSED, "gspmd"])
def test_what_cannot_be_compiled_is_not_called_invalid(from_jax, name):
    with pytest.raises(UnsupportedError):
        tw.compile(from_jax[name])


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        (", use_global_device_ids", "", UnsupportedError),
        ('["x"=2]>', '["x"=2], device_ids=[1, 0]>', UnsupportedError),
        ('["x"=2]>', '["x"=128]>', UnsupportedError),
        (
            "sdy.return",
            '%r = sdy.all_slice [{"x"}, {}] %arg1 out_sharding=<@mesh, []> : tensor<f32>\n',
            UnsupportedError,
        ),
        ("in_shardings=[<@mesh", "in_shardings=[<@other", InvalidIRError),
        ('[{}, {"x"}]>] out', '[{"x"}, {}]>] out', InvalidIRError),
    ],
)
def test_an_edited_map(from_jax, old, new, error):
    text = from_jax["product"][0]
    assert old in text
    with pytest.raises(error):
        tw.compile(text.replace(old, new))
