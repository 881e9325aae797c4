"""The ops that span a mesh. Each operand and result is a stack, with one tensor for every chip, row by row."""

import itertools
import math
from functools import partial

import torch
import torch.nn.functional as F
from frontends.ttir.programs import Raw, case, function_text, op_text
from torch import randint, randn

REDUCTIONS = {"sum": torch.sum, "max": torch.amax, "min": torch.amin, "prod": torch.prod}


def lines(mesh, axis):
    """The groups of chips that an op along the axis joins."""
    return torch.arange(math.prod(mesh)).reshape(mesh).movedim(axis, 1).tolist()


def within(groups, formula):
    """An oracle from a formula, which takes the stacks of one group and gives a result for each of its chips."""

    def oracle(*stacks):
        found = {}
        for group in groups:
            found |= zip(group, formula(*(x if x is None else x[group] for x in stacks)), strict=True)
        return torch.stack([found[chip] for chip in sorted(found)])

    return oracle


def dense(rows):
    return Raw(f"dense<{rows}> : tensor<{len(rows)}x{len(rows[0])}xi64>")


def _gathered(groups, dim):
    return within(groups, lambda xs: [torch.cat([*xs], dim)] * len(xs))


def along(mesh, axis, x, reductions=REDUCTIONS):
    """The plain collectives."""
    groups, cluster = lines(mesh, axis), {"cluster_axis": axis}
    yield case("all_gather", _gathered(groups, -1), x, all_gather_dim=-1, **cluster)
    yield case("all_gather", _gathered(groups, 0), x, all_gather_dim=0, **cluster)
    own = within(groups, lambda xs: [each.chunk(len(xs), 1)[n] for n, each in enumerate(xs)])
    yield case("mesh_partition", own, x, dim=1, **cluster)
    for how in reductions:
        settings = cluster | {"reduce_type": Raw(f"#ttcore.reduce_type<{how}>")}
        total = within(groups, lambda xs, how=how: [REDUCTIONS[how](xs, 0).to(xs.dtype)] * len(xs))
        yield case("all_reduce_async" if how == "min" else "all_reduce", total, x, **settings)
        yield case("reduce_scatter", lambda x, total=total: own(total(x)), x, scatter_dim=1, **settings)


def among(groups, x):
    """The collectives that list their chips."""
    listed, count = {"replica_groups": dense(groups)}, len(groups[0])
    yield case("collective_broadcast", within(groups, lambda xs: [xs[0]] * len(xs)), x, **listed)
    for split, joined in ((1, 0), (0, 1), (1, 1)):

        def exchanged(xs, split=split, joined=joined):
            return [torch.cat([each.chunk(count, split)[n] for each in xs], joined) for n in range(count)]

        settings = {"split_dim": split, "concat_dim": joined, "split_count": count}
        yield case("all_to_all", within(groups, exchanged), x, **settings, **listed)
    pairs = [[*pair] for group in groups for pair in itertools.pairwise(group)]
    shifted = within(groups, lambda xs: [torch.zeros_like(xs[0]), *xs[:-1]])
    yield case("collective_permute", shifted, x, source_target_pairs=dense(pairs))


def norms(mesh, axis):
    def shared(norm):
        def formula(*stacks):
            x, *affine, residual = (each if each is None else torch.cat([*each], -1) for each in stacks)
            x = x if residual is None else x + residual
            return norm(x, x.shape[-1:], *affine, eps=0.1).chunk(mesh[axis], -1)

        return within(lines(mesh, axis), formula)

    chips, settings = math.prod(mesh), {"cluster_axis": axis, "epsilon": 0.1}
    x, residual = randn(chips, 3, 8) + torch.linspace(-1, 1, chips).reshape(-1, 1, 1), randn(chips, 3, 8)
    weight, bias = randn(2, chips, 8)
    yield case("distributed_rms_norm", shared(F.rms_norm), x, weight, None, **settings)
    yield case("distributed_rms_norm", shared(F.rms_norm), x, None, residual, **settings)
    yield case("distributed_layer_norm", shared(F.layer_norm), x, weight, bias, residual, **settings)
    yield case("distributed_layer_norm", shared(F.layer_norm), x, None, bias, None, **settings)


def experts(mesh, axis):
    """Each chip has two experts, which are not neighbours. Each of its 2×4 tokens chooses two."""
    chips, groups, count = math.prod(mesh), lines(mesh, axis), mesh[axis]
    owners, cluster = torch.arange(2 * chips).flip(0) % chips, {"num_devices": count, "cluster_axis": axis}
    own = [(owners == chip).nonzero()[:, 0].tolist() for chip in range(chips)]
    one_hot = F.one_hot(owners).int().expand(chips, 1, 1, -1, -1)
    x, chosen = randn(chips, 2, 4, 1, 8), randn(chips, 2, 4, 1, 2 * chips).argsort(-1)[..., :2].int()

    def joined(dim, *shape):
        return lambda x: _gathered(groups, dim)(x.reshape(chips, *shape, -1))

    for dim in (1, 2):
        spread = joined(dim, 1, 2, 4)
        yield case("all_to_all_dispatch", lambda x, y, _, f=spread: (f(x), f(y)), x, chosen, one_hot, **cluster)

    def dispatched(x, chosen, scores, _):
        x, chosen, scores = map(joined(1, 1, 8), (x, chosen, scores))
        wanted = torch.stack([(owners[chosen[chip].long()] == chip).any(-1, keepdim=True) for chip in range(chips)])
        return x * wanted, chosen, scores

    flat = (each.reshape(chips, 1, 1, 8, -1) for each in (x, chosen, randn(*chosen.shape)))
    table = owners.int().expand(chips, 1, 1, chips, -1)
    yield case("all_to_all_dispatch_metadata", dispatched, *flat, table, **cluster)

    metadata = joined(1, 1, 2, 4)(chosen)

    def combined(dim, outputs):
        results = torch.zeros(chips, 2, 2 * count, 4, 8)
        for group in groups:
            for chip, k, b, s in itertools.product(group, range(2), range(2 * count), range(4)):
                expert = int(metadata[chip, 0, b, s, k])
                if (owner := int(owners[expert])) in group:
                    results[chip, k, b, s] = outputs[owner, own[owner].index(expert), b, s]
        return within(groups, lambda xs: [each.chunk(count, dim)[n] for n, each in enumerate(xs)])(results)

    operands = randn(chips, 2, 2 * count, 4, 8), metadata, one_hot
    for dim in (1, 2):
        settings = cluster | {"num_experts_per_tok": 2, "output_shard_dim": dim}
        yield case("all_to_all_combine", lambda x, *_, dim=dim: combined(dim, x), *operands, **settings)

    def remapped(scores, _, metadata):
        is_chosen = torch.zeros_like(scores).scatter(-1, metadata.long(), 1)
        scores, is_chosen = (torch.stack([x[n][..., own[n]] for n in range(chips)]) for x in (scores, is_chosen))
        runs = [run.amax(1) for run in is_chosen.reshape(chips, -1, 2).split(3, 1)]
        return scores * is_chosen, torch.stack(runs, 1)[:, None, None]

    scores = randn(chips, 1, 2 * count, 4, 2 * chips)
    yield case("moe_expert_token_remap", remapped, scores, one_hot, metadata, reduction_size=3)


def _swiglu(gate, up):
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


def expert_layers(mesh, axis):
    """Each chip has two experts of its own, in the second of two layers. All the chips route the tokens alike."""
    chips, tokens = math.prod(mesh), 2 * mesh[axis]
    owners, chosen = torch.arange(2 * chips).flip(0) // 2, randn(tokens, 2 * chips).argsort(-1)[:, :2]

    def oracle(gating, x, _chosen, _scores, _owners, w0, w1, w2, *biases):
        results = torch.zeros(chips, 2, 2, 32)
        for group, token, k in itertools.product(lines(mesh, axis), range(tokens), range(2)):
            if (owner := int(owners[chosen[token, k]])) in group:
                own, row = (owner, 1, chosen[token, k] % 2), x[owner, 0, token]
                b0, b1, b2 = (0 if each is None else each[own] for each in biases)
                results[group[token // 2], k, token % 2] = gating(row @ w0[own] + b0, row @ w1[own] + b1) @ w2[own] + b2
        return results

    routes = chosen.int().expand(chips, 1, -1, -1), randn(chips, 1, tokens, 2), owners.int().expand(chips, chips, -1)
    operands = randn(chips, 1, tokens, 32), *routes, *randn(2, chips, 2, 2, 32, 32) / 6, randn(chips, 2, 2, 32, 32) / 50
    settings = {"layer_id": 1, "output_height_shard_dim": 4, "intermediate_size": 32, "cluster_axis": axis}
    yield case("moe_compute", partial(oracle, lambda gate, up: F.silu(gate) * up), *operands, *[None] * 3, **settings)
    settings["activation_function"] = Raw("#ttcore.moe_activation_function<swiglu>")
    yield case("moe_compute", partial(oracle, _swiglu), *operands, *randn(3, chips, 2, 2, 32) * 4, **settings)


def _axes(mesh):
    return [axis for axis in (0, 1) if mesh[axis] > 1]


def collectives(mesh, x, reductions=REDUCTIONS):
    """Groups may follow an axis, or cross both in any order."""
    crossing = torch.arange(len(x)).roll(1).reshape(-1, 2).flip(1).tolist()
    own = within([[*range(len(x))]], lambda xs: [each.chunk(len(xs), 1)[n] for n, each in enumerate(xs)])
    yield case("mesh_partition", own, x, dim=1)
    yield from among(crossing, x)
    for axis in _axes(mesh):
        yield from along(mesh, axis, x, reductions)
        yield from among(lines(mesh, axis), x)


FAMILIES = {
    "floats": lambda mesh: collectives(mesh, randn(math.prod(mesh), 4, 8)),
    "integers": lambda mesh: collectives(mesh, randint(-(2**40), 2**40, (math.prod(mesh), 4, 8)), ["sum"]),
    "int32": lambda mesh: collectives(mesh, randint(-(2**20), 2**20, (math.prod(mesh), 4, 8)).int(), ["sum", "min"]),
    "bools": lambda mesh: collectives(mesh, randn(math.prod(mesh), 4, 8) > 0, ["max"]),
    "norms": lambda mesh: [each for axis in _axes(mesh) for each in norms(mesh, axis)],
    "experts": lambda mesh: [each for axis in _axes(mesh) for each in experts(mesh, axis)],
    "layers": lambda mesh: [each for axis in _axes(mesh) for each in expert_layers(mesh, axis)],
}


def on_mesh(mesh):
    return [each for family in FAMILIES.values() for each in family(mesh)]


def mesh_shard(source, result, direction, dims=(0, 0)):
    """``source`` and ``result`` are pairs of a name and a tensor."""
    counts = [max(pair) // min(pair) for pair in zip(source[1].shape, result[1].shape, strict=True)]
    settings = {
        "shard_type": Raw("#ttcore.shard_type<devices>"),
        "shard_direction": Raw(f"#ttcore.shard_direction<{direction}>"),
        "shard_shape": tuple(counts),
        "shard_dims": dims,
    }
    return op_text("mesh_shard", [source], [result], settings)


def program_on_mesh(cases):
    """One function of all the cases, which takes and gives stacks joined in their first dimension."""
    arguments, text, results, expected = [], [], [], []
    for number, each in enumerate(cases):
        stacks = each.oracle(*each.operands)
        stacks = [stacks] if isinstance(stacks, torch.Tensor) else stacks
        operands = [(f"%x{number}_{n}", x if x is None else x[0]) for n, x in enumerate(each.operands)]
        given = [(f"%y{number}_{n}", y[0]) for n, y in enumerate(stacks)]
        for part, x in zip(operands, each.operands, strict=True):
            if x is not None:
                arguments.append((f"{part[0]}_whole", x.flatten(0, 1).contiguous()))
                text.append(mesh_shard(arguments[-1], part, "full_to_shard"))
        text.append(op_text(each.op, operands, given, each.attributes))
        for part, y in zip(given, stacks, strict=True):
            results.append((f"{part[0]}_whole", y.flatten(0, 1)))
            text.append(mesh_shard(part, results[-1], "shard_to_full"))
            expected.append((each, results[-1][1]))
    return function_text(arguments, text, results), [x for _, x in arguments], expected
