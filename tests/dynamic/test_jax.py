"""StableHLO from ``jax.export`` with symbolic shapes: the saved program agrees with JAX at every size in range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dynamic_programs import reloaded
from jax import export, lax

import tilewright as tw

KERNEL = np.linspace(-1, 1, 36, dtype=np.float32).reshape(3, 3, 2, 2)


def convolved(x, stride, padding):
    return lax.conv_general_dilated(x, KERNEL, (stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def pooled(x, start, combine, padding):
    return lax.reduce_window(x, start, combine, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def places(x):
    return jnp.argmax(x, 1)


def divisions(x):
    n = x.shape[1]
    return x + (n - 4) // 3, x + (n - 4) % 3, x + n // x.shape[0], x + n % x.shape[0], x + lax.div(n - jnp.int32(4), 3)


#: Of an array of (b, n).
MATRICES = {
    "softmax": lambda x: jax.nn.softmax(x @ x.T / x.shape[1])[:, -1],
    "reductions": lambda x: (x.mean(), x.var(1), x.max(0), places(x), jnp.argmin(x), (x > 0).all(1)),
    "divisions": divisions,
    "sizes as truths": lambda x: x + jnp.asarray(x.shape[1]).astype(bool) + jnp.asarray(x.shape[1] * 100).astype("i1"),
    "strides": lambda x: (x[:, ::2], x[::-1], x[:, ::3].mean(), x[-1]),
    "joins": lambda x: (jnp.concatenate([x, x]), jnp.tile(x, (2, 3)), jnp.stack([x, x]).reshape(-1, 2)),
    "pads": lambda x: (jnp.pad(x, ((1, 2), (0, x.shape[0]))), lax.pad(x, x[0, 0], [(0, 0, 0), (1, 1, 2)])),
    "iotas": lambda x: (jnp.tril(x), jnp.eye(x.shape[1]), jnp.arange(x.shape[0], 3 * x.shape[0])),
    "cumulative": lambda x: (jnp.cumsum(x, 1), lax.cumprod(x, 0, reverse=True)),
    "cumulative maximum": lambda x: (lax.cummax(x, 1), lax.cummin(x, 0, reverse=True), lax.cumlogsumexp(x, 1)),
    "sort": lambda x: (jnp.sort(x, 1), jnp.argsort(x, 0)),
    "top k": lambda x: (*lax.top_k(x, x.shape[1]), *lax.top_k(x, 1)),
    "approximate top k": lambda x: lax.approx_max_k(x, x.shape[1]),
    "gather": lambda x: (
        x[:, places(x)],
        x[jnp.arange(x.shape[0]), places(x)],
        jnp.take_along_axis(x, x.argsort(1), 1),
    ),
    "scatter": lambda x: (x.at[:, places(x)].add(1), x.at[0].set(2), jax.nn.one_hot(places(x), x.shape[1])),
    "dynamic slices": lambda x: (
        lax.dynamic_slice(x, (0, places(x)[0]), (x.shape[0], 1)),
        lax.dynamic_update_slice(x, x[:1] * 2, (places(x)[0], 0)),
    ),
    "scan": lambda x: lax.scan(lambda total, row: (total + row, total * row), x[0], x),
    "loop": lambda x: lax.fori_loop(0, x.shape[1], lambda i, y: y * 0.5 + x[:, i], x[:, 0]),
    "branch": lambda x: lax.cond(x.sum() > 0, lambda: x * x.shape[0], lambda: -x),
    "random": lambda x: x + jax.random.uniform(jax.random.key(1), x.shape),
    "random bits": lambda x: lax.rng_bit_generator(jnp.arange(4, dtype="u4"), x.shape)[1],
    "gradient": jax.grad(lambda x: jnp.tanh(x @ x.T).mean()),
    "attention": lambda x: jax.nn.dot_product_attention(*[jnp.stack([x, -x], -1)[:, :, None]] * 3, is_causal=True),
}
#: Of an array of (b, h, w, 2).
IMAGES = {
    "convolutions": lambda x: convolved(convolved(x, 2, "SAME"), 2, "SAME") + convolved(x, 1, "VALID").mean(),
    "pools": lambda x: (pooled(x, -np.inf, lax.max, "SAME"), pooled(x, 0.0, lax.add, "VALID")),
    "residual": lambda x: convolved(x, 2, "SAME") + x.mean((1, 2), keepdims=True) + pooled(x, 0.0, lax.add, "SAME"),
    "resize": lambda x: jax.image.resize(x, (x.shape[0], 2 * x.shape[1], 5, 2), "linear"),
}
SAMPLE = {"divisions", "sizes as truths", "cumulative", "scan", "top k"}


def exported(function, *specs, constraints=()):
    scope = export.SymbolicScope(constraints)
    shapes = (jax.ShapeDtypeStruct(export.symbolic_shape(spec, scope=scope), np.float32) for spec in specs)
    return export.export(jax.jit(function))(*shapes).mlir_module()


def assert_agrees(program, function, *shapes):
    arrays = [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]
    for ours, theirs in zip(*map(jax.tree.leaves, (program(*arrays), jax.jit(function)(*arrays))), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.sample(*SAMPLE)
@pytest.mark.parametrize("name", MATRICES)
def test_matrices(name, tmp_path):
    program = tw.compile(exported(MATRICES[name], "b, n", constraints=["b <= 50", "n <= 50"]))
    assert_agrees(reloaded(program, tmp_path), MATRICES[name], (1, 1))
    assert_agrees(reloaded(tw.compile(program.ir()), tmp_path), MATRICES[name], (3, 5))


@pytest.mark.sample(*SAMPLE)
@pytest.mark.parametrize("name", IMAGES)
def test_images(name, tmp_path):
    program = tw.compile(exported(IMAGES[name], "b, h, w, 2", constraints=["h >= 3", "w >= 3"]))
    assert_agrees(reloaded(program, tmp_path), IMAGES[name], (1, 3, 4, 2))
    assert_agrees(reloaded(tw.compile(program.ir()), tmp_path), IMAGES[name], (3, 10, 7, 2))


def test_sizes_that_are_formulas(tmp_path):
    def function(x, y):
        return x.reshape(-1, 2).sum(1)[:, None] + y[1:]

    program = reloaded(tw.compile(exported(function, "2*b", "n+1")), tmp_path)
    assert_agrees(program, function, (2,), (2,))
    assert_agrees(program, function, (10,), (4,))
    with pytest.raises(tw.Error, match="dimension 0 of arg0 is 5"):
        program(np.zeros(5, np.float32), np.zeros(2, np.float32))
