"""Whole programs that JAX lowers, and the kernels that they reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frontends.stablehlo.jax_oracle import assert_gives, assert_matches_jax, integers, lowered, optimized_ops, randn
from jax import lax

import tilewright as tw
from tilewright.errors import ExecutionError


def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], 1).mean()


def mlp(layers, x):
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def cnn(weights, x):
    for kernel, stride in zip(weights[:2], (1, 2), strict=True):
        x = lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        x = lax.reduce_window(jax.nn.relu(x), -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
    return x.reshape(len(x), -1) @ weights[2]


def layer_norm(x, scale, offset):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * scale + offset


def rms_norm(x, scale):
    return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * scale


def transformer_block(weights, x):
    scale, offset, qkv, out, up, down = weights
    query, key, value = jnp.einsum("btd,ndhk->nbthk", layer_norm(x, scale, offset), qkv)
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / np.sqrt(query.shape[-1])
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf)
    x += jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value).reshape(x.shape) @ out
    return x + jax.nn.gelu(rms_norm(x, scale) @ up, approximate=False) @ down


LAYERS = [(randn(12, 20) / 3, randn(20)), (randn(20, 5) / 4, randn(5))]
KERNELS = [randn(3, 3, 3, 8) / 5, randn(3, 3, 8, 6) / 8, randn(24, 5) / 5]
BLOCK = [randn(16), randn(16, seed=1), randn(3, 16, 2, 8) / 4, randn(16, 16) / 4, randn(16, 24) / 4, randn(24, 16) / 5]
LABELS = integers(0, 5, 4)


def test_mlp():
    assert optimized_ops(assert_matches_jax(mlp, LAYERS, randn(4, 12))).count("matmul") == 2


def test_mlp_gradient():
    assert_matches_jax(jax.value_and_grad(lambda w, x, y: cross_entropy(mlp(w, x), y)), LAYERS, randn(4, 12), LABELS)


def test_cnn():
    ops = optimized_ops(assert_matches_jax(cnn, KERNELS, randn(4, 16, 16, 3)))
    assert (ops.count("conv2d"), ops.count("max_pool2d")) == (2, 2)


def test_cnn_gradient():
    gradient = jax.grad(lambda w, x, y: cross_entropy(cnn(w, x), y))
    assert "conv_transpose2d" in optimized_ops(assert_matches_jax(gradient, KERNELS, randn(4, 16, 16, 3), LABELS))


def test_transformer_block():
    ops = optimized_ops(assert_matches_jax(transformer_block, BLOCK, randn(2, 6, 16)))
    assert {"layer_norm", "rms_norm", "scaled_dot_product_attention", "gelu"} <= set(ops)


@pytest.mark.parametrize(("shared_heads", "masked"), [(4, False), (4, True), (2, True)])
def test_the_attention_of_jax_is_one_op(shared_heads, masked):
    def attend(query, key, value, mask):
        return jax.nn.dot_product_attention(query, key, value, mask=mask if masked else None, is_causal=masked)

    mask = randn(2, 1, 6, 6) > 0
    mask[0, 0, 3] = False
    key, value = (randn(2, 6, shared_heads, 8, seed=seed) for seed in (1, 2))
    program = assert_matches_jax(attend, randn(2, 6, 4, 8), key, value, mask)
    assert "scaled_dot_product_attention" in optimized_ops(program)


@pytest.mark.parametrize("axis", [0, -1])
def test_softmax_is_one_op(axis):
    assert optimized_ops(assert_matches_jax(lambda x: jax.nn.softmax(x, axis), randn(5, 5))) == ["softmax"]


LOOK_ALIKES = {
    "softmax": lambda x: jnp.exp(x - x.max(1)) / jnp.exp(x - x.max(1)).sum(1),
    "layer_norm": lambda x: (x - x.mean(-1)) * lax.rsqrt(x.var(-1) + 1e-5),
    "rms_norm": lambda x: x * lax.rsqrt((x * x).sum(-1, keepdims=True) / 4 + 1e-5),
    "gelu": lambda x: 0.5 * x * lax.erfc(x * 0.5**0.5),
    "scaled_dot_product_attention": lambda x: jax.nn.softmax(x @ x.T, 0) @ x,
}


@pytest.mark.parametrize("op", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(op):
    assert op not in optimized_ops(assert_matches_jax(LOOK_ALIKES[op], randn(5, 5)))


def test_scan_and_its_gradient():
    def loss(weight, xs):
        last, outputs = lax.scan(lambda h, x: (jnp.tanh(h @ weight + x), h.sum()), jnp.ones(6), xs)
        return last.sum() + outputs.prod()

    assert_matches_jax(jax.value_and_grad(loss), randn(6, 6) / 3, randn(5, 6))


def test_threefry_bit_for_bit():
    def draw(seed):
        first, second = jax.random.split(jax.random.key(seed))
        numbers = jax.random.uniform(second, (3, 7)).view(np.uint32)
        return jax.random.bits(first, (9,)), numbers, jax.random.key_data(jax.random.fold_in(first, 3))

    assert_matches_jax(draw, np.array(42, np.uint32))


def test_normal_numbers():
    assert_matches_jax(lambda key: jax.random.normal(key, (999,)), np.array([0, 7], np.uint32), tolerance=1e-6)


def test_a_sharding_for_one_device_changes_nothing():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "rows"), jax.P("rows"))
    assert_matches_jax(lambda x: lax.with_sharding_constraint(x * 2, sharding), randn(4, 3))


def test_while():
    def collatz(n):
        return lax.while_loop(
            lambda s: s[0] > 1, lambda s: (jnp.where(s[0] % 2, 3 * s[0] + 1, s[0] // 2), s[1] + 1), (n, 0)
        )

    program = assert_matches_jax(collatz, np.array(27, np.int32))
    assert program(np.array(1, np.int32))[1] == 0


@pytest.mark.parametrize("index", [-1, 1, 7])
def test_case(index):
    branches = [jnp.sin, lambda x: lax.fori_loop(0, 3, lambda i, y: y * i + 1, x), jnp.negative]
    assert_matches_jax(lambda i, x: lax.switch(i, branches, x), np.array(index, np.int32), randn(4))


def test_a_loop_that_never_ends_is_stopped():
    start = np.array(1, np.float32)
    program = tw.compile(lowered(lambda x: lax.while_loop(lambda y: y > 0, jnp.sqrt, x), start), max_iterations=100)
    with pytest.raises(ExecutionError, match="100"):
        program(start)
    assert program(np.array(-1, np.float32)) == -1


def floats(*values):
    return np.array(values, np.float32)


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def picked(x, indices):
    return jax.grad(lambda y: jnp.take_along_axis(y, indices, 1).sum())(x)


LOWEST = -(2**31)
# A function, its arguments, and the right answer.
FAULTS_ELSEWHERE = {
    "integers through floats": (
        lambda x: (x.argmax(), x.cumsum()),
        [ints(2**24, 2**24 + 1)],
        (np.int32(1), ints(2**24, 2**25 + 1)),
    ),
    "ties and NaN": (lambda x: x.argmax(1), [floats([3, 1, 3], [1, np.nan, 3])], ints(0, 1)),
    "spare lanes": (lambda x: (x.max(), x.argmax()), [np.arange(-19, 0, dtype=np.int8)], (np.int8(-1), np.int32(18))),
    "gradient of take_along_axis": (picked, [randn(2, 3), ints([0, 0], [2, 1])], floats([2, 0, 0], [0, 1, 1])),
    "repeats add up": (lambda x, i: x.at[i].add(1), [floats(0, 0, 0), ints(2, 0, 2)], floats(1, 0, 2)),
    "a slice past the end": (lambda x, i: lax.dynamic_slice(x, i, (2,)), [floats(1, 2, 3), ints(5)], floats(2, 3)),
    "traps": (
        lambda a, b: (lax.div(a, b), lax.rem(a, b)),
        [ints(7, LOWEST), ints(0, -1)],
        (ints(-1, LOWEST), ints(7, 0)),
    ),
    "signed overflow": (lambda x: x + 1 > x, [ints(2**31 - 1)], np.array([False])),
    "cancellation": (jax.nn.softmax, [floats(1000, 1000, -np.inf)], floats(0.5, 0.5, 0)),
    "a cast fused away": (lambda x: x.astype(np.float16).astype(x.dtype) - x, [floats(2049, 7e4)], floats(-1, np.inf)),
    "identities that floats lack": (lambda x: x * 0, [floats(np.inf, np.nan, 1)], floats(np.nan, np.nan, 0)),
}


@pytest.mark.parametrize("name", FAULTS_ELSEWHERE)
def test_a_case_that_went_wrong_elsewhere(name):
    function, args, expected = FAULTS_ELSEWHERE[name]
    assert_gives(lowered(function, *args), args, expected)


def test_a_program_takes_the_arrays_of_jax():
    def function(x, key, scale):
        return x * scale.astype(x.dtype) + jax.random.uniform(key, x.shape)

    args = jnp.arange(6.0).reshape(2, 3).T, jax.random.PRNGKey(1), jnp.bfloat16(0.5)
    program = tw.compile(jax.jit(function).lower(*args).as_text())
    np.testing.assert_allclose(program(*args), function(*args), rtol=1e-6)
    with pytest.raises(tw.Error, match=r"must be a tensor, not \w+Tracer"):
        jax.jit(program)(*args)


@pytest.mark.parametrize("count", [None, 3])
def test_typed_keys_are_arguments(count):
    def draw(keys):
        return jax.vmap(lambda key: jax.random.uniform(key, (4,)))(keys.reshape(-1))

    keys = [jax.random.split(key, count) if count else key for key in map(jax.random.key, (1, 2))]
    program = tw.compile(jax.jit(draw).lower(keys[0]).as_text())
    np.testing.assert_array_equal(program(keys[1]), draw(keys[1]))
