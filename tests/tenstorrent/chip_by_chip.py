"""Has one chip stand for a mesh: each call of ttnn is made once for every chip, and torch does the collectives."""

import inspect

import torch

COLLECTIVES = {
    "all_gather": lambda parts, place, dim: torch.cat(parts, dim),
    "all_reduce": lambda parts, place: sum(parts),
    "reduce_scatter": lambda parts, place, dim: sum(parts).chunk(len(parts), dim)[place],
    "mesh_partition": lambda parts, place, dim: parts[place].chunk(len(parts), dim)[place],
}


class Shards(tuple):
    """A tensor that each chip has its own of. Any other is the same on all."""


def _on(chip, value):
    if isinstance(value, list):
        return [_on(chip, each) for each in value]
    return value[chip] if isinstance(value, Shards) else value


def _differs(value):
    return any(map(_differs, value)) if isinstance(value, list) else isinstance(value, Shards)


class ChipByChip:
    """Stands for the ttnn module."""

    def __init__(self, module, mesh):
        self._module, self._mesh, self._chips = module, mesh, range(mesh[0] * mesh[1])

    def from_host_shards(self, parts, shape):
        assert (len(parts), tuple(shape)) == (len(self._chips), self._mesh)
        return Shards(parts)

    def get_device_tensors(self, x):
        return [_on(chip, x) for chip in self._chips]

    def _collective(self, formula, x, cluster_axis, memory_config=None, **settings):
        ttnn, like, results = self._module, _on(0, x), []
        values = [ttnn.to_torch(ttnn.from_device(part)).float() for part in self.get_device_tensors(x)]
        for chip in self._chips:
            at = divmod(chip, self._mesh[1])
            line = [
                values[n] for n in self._chips if divmod(n, self._mesh[1])[1 - cluster_axis] == at[1 - cluster_axis]
            ]
            made = formula(line, at[cluster_axis], **settings).as_subclass(torch.Tensor).contiguous()
            made = ttnn.from_torch(made, dtype=like.dtype, layout=like.layout)
            results.append(ttnn.to_device(made, like.device(), memory_config=memory_config))
        return Shards(results)

    def __getattr__(self, name):
        if name in COLLECTIVES:
            return lambda *args, **kwargs: self._collective(COLLECTIVES[name], *args, **kwargs)
        found = getattr(self._module, name)
        if name in ("transformer", "experimental"):
            return ChipByChip(found, self._mesh)
        if inspect.isclass(found) or not callable(found):
            return found

        def on_each(*args, **kwargs):
            if not _differs([*args, *kwargs.values()]):
                return found(*args, **kwargs)
            return Shards(
                found(*_on(chip, [*args]), **{key: _on(chip, x) for key, x in kwargs.items()}) for chip in self._chips
            )

        return on_each
