"""Programs of `jax.shard_map`. As a script, it runs them on eight CPU devices, which only a new process can have."""

import pickle
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

X = np.random.default_rng(0).integers(-4, 5, (16, 8)).astype("f4")
ROW, GRID, CUBE = {"x": 2}, {"x": 2, "y": 4}, {"x": 2, "y": 2, "z": 2}
XY, YX = ("x", "y"), ("y", "x")


def _mesh(sizes):
    devices = np.array(jax.devices()[: np.prod([*sizes.values()])]).reshape(*sizes.values())
    return Mesh(devices, tuple(sizes))


def _map(sizes, function, takes, gives, **others):
    return lambda x: jax.shard_map(
        function, mesh=_mesh(sizes), in_specs=takes, out_specs=gives, check_vma=False, **others
    )(x)


def _collectives(axes, a):
    return (
        lax.psum(a, axes),
        lax.pmax(a.astype(int), axes),
        lax.pmean(a, axes),
        lax.all_gather(a, axes, axis=1, tiled=True),
        lax.all_gather(a, axes)[1],
        lax.psum_scatter(a, axes, scatter_dimension=1, tiled=True),
        lax.all_to_all(a, axes, 1, 0, tiled=True),
        lax.ppermute(a, axes, [(0, 1)]),
        a * lax.axis_index(axes),
    )


def _along(sizes, axes):
    return _map(sizes, partial(_collectives, axes), P(tuple(sizes)), P(tuple(sizes)))


def _in_groups(a):
    groups = {"axis_index_groups": [[3, 0], [1, 2]]}
    return lax.psum(a, "y", **groups), lax.all_gather(a, "y", tiled=True, **groups)


def _constrained(x):
    return lax.with_sharding_constraint(x * 2, NamedSharding(_mesh(GRID), P("y")))


COMPILED = {
    "no collective": _map(ROW, lambda a: a * 2, P("x"), P("x")),
    "one device": _map({"x": 1}, lambda a: (lax.psum(a, "x"), lax.all_gather(a, "x")), P("x"), P("x")),
    "row": _along(ROW, "x"),
    "rows": _along(GRID, "x"),
    "columns": _along(GRID, "y"),
    "both axes": _along(GRID, XY),
    "both axes, swapped": _along(GRID, YX),
    "three axes": _along(CUBE, "y"),
    "groups": _map(GRID, _in_groups, P(XY), P(XY)),
    "tiles out of order": _map(GRID, lambda a: a.cumsum(0), P(YX), P("x", "y")),
    "tiles joined out of order": _map(CUBE, lambda a: a.cumsum(0), P("z", "x"), P("x", "z")),
    "some axes manual": _map(GRID, lambda a: lax.psum(a.cumsum(0), "y"), P("y"), P(), axis_names={"y"}),
    "product": _map(ROW, lambda a: lax.psum(a @ a.T, "x"), P(None, "x"), P()),
    "loop within": _map(ROW, lambda a: lax.fori_loop(0, 3, lambda _, a: a.cumsum(0), a), P("x"), P("x")),
    "gradient": jax.grad(lambda x: _map(GRID, lambda a: lax.psum((a * a).sum(), XY), P(*XY), P())(x)),
    "constrained": _constrained,
}
REFUSED = {
    "collective in a loop": _map(ROW, lambda a: lax.fori_loop(0, 3, lambda _, a: lax.psum(a, "x"), a), P("x"), P("x")),
    "map in a loop": lambda x: lax.fori_loop(0, 3, lambda _, a: COMPILED["no collective"](a), x),
    "complex": lambda x: _map(ROW, jnp.conj, P("x"), P("x"))(x + 1j).imag,
    "callback": _map(ROW, lambda a: (jax.debug.print("{}", a), a)[1], P("x"), P("x")),
    "nested": _map(
        GRID, jax.shard_map(lambda a: a * 2, in_specs=P("y"), out_specs=P("y"), axis_names={"y"}), P("x"), P("x"),
        axis_names={"x"},
    ),
}  # fmt: skip


def _text(function):
    return jax.jit(function).lower(X).as_text(debug_info=True)


def _generic(function):
    return jax.jit(function).lower(X).compiler_ir().operation.get_asm(print_generic_op_form=True)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    found = {
        name: (_text(each), _generic(each), [*map(np.asarray, jax.tree.leaves(jax.jit(each)(X)))])
        for name, each in COMPILED.items()
    }
    found |= {name: _text(each) for name, each in REFUSED.items()}
    jax.config.update("jax_use_shardy_partitioner", False)
    found["gspmd"] = _text(_along(ROW, "x"))
    Path(sys.argv[1]).write_bytes(pickle.dumps(found))
