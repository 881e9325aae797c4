"""Steps of text generation whose state stays on the card, against torch with no cache and against real ttnn."""

import os
import subprocess
from dataclasses import replace
from functools import cache

import pytest
import torch
from tenstorrent.calibration import compare, scattered
from tenstorrent.real_ttnn import SIMULATED, needs_ttnn
from torch import nn
from torch.nn import functional

from tilewright.api import compiling as api
from tilewright.api.generation.steps import in_place, leave_out_logits
from tilewright.errors import InvalidIRError
from tilewright.frontends.torch.convert import convert
from tilewright.frontends.torch.examples import example_for
from tilewright.frontends.torch.ops import generation
from tilewright.frontends.torch.trace import trace
from tilewright.ir import ttnn
from tilewright.ir.chips import BOARDS
from tilewright.ir.functions import entries
from tilewright.runtime.comparing import correlation, relative_error
from tilewright.targets import generation as state
from tilewright.targets.tenstorrent.generation import CardLoop
from tilewright.targets.tenstorrent.memory.checker import replay
from tilewright.targets.tenstorrent.mock.environment import interpreter
from tilewright.targets.tenstorrent.mock.judge import Judge
from tilewright.targets.tenstorrent.options import CardOptions
from tilewright.targets.tenstorrent.summary import summary_of

USERS, PROMPT, VOCABULARY = 2, 64, 200


class Tiny(nn.Module):
    """A product, then one layer of attention in which two heads share their keys and values."""

    def __init__(self, width=64, inner=64, head=32, capacity=96, window=None):
        super().__init__()
        torch.manual_seed(0)
        self.size, self.capacity, self.window = head, capacity, window
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(capacity, width)
        self.up, self.mix = nn.Linear(width, inner), nn.Linear(inner, 8 * head)
        self.head = nn.Linear(4 * head, VOCABULARY, bias=False)
        with torch.no_grad():  # so that each position, and the bias, shows in the logits
            self.mix.weight *= 4
            self.up.bias.normal_()
        self.requires_grad_(False)

    def heads(self, tokens, places):
        mixed = self.mix(self.up(self.tokens(tokens) + self.places(places)).relu())
        return [
            x.unflatten(2, (-1, self.size)).transpose(1, 2)
            for x in mixed.split([4 * self.size, *[2 * self.size] * 2], 2)
        ]

    def logits(self, query, keys, values, mask, places):
        if self.window:
            mask = mask & (torch.arange(keys.shape[2]) > places[:, None, :, None] - self.window)
        return self.head(
            functional.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
            .transpose(1, 2)
            .flatten(2)
        )[:, -1]

    def forward(self, tokens, places, positions, _, *caches):
        query, *new = self.heads(tokens, places)
        caches = [generation.write_cache(*pair, positions) for pair in zip(caches, new, strict=True)]
        count = tokens.shape[1]
        logits = self.logits(query, *caches, generation.visible(positions, count, self.capacity), places)
        moved = (generation.advance(each, count) for each in (places, positions))
        return generation.greedy(logits).expand_as(tokens), *moved, logits, *caches

    def without_cache(self, tokens):
        places = torch.arange(len(tokens))[None]
        return self.logits(*self.heads(tokens[None], places), places <= places.T, places)[0]

    def empty(self, count):
        tokens, places = torch.zeros(USERS, count).int(), torch.arange(count).int().repeat(USERS, 1)
        caches = (torch.zeros(USERS, 2, self.capacity, self.size) for _ in "kv")
        return [tokens, places, torch.zeros(USERS).int(), torch.zeros(USERS, VOCABULARY), *caches]


MODELS = {
    "plain": {},
    "ragged": {"head": 24, "capacity": 70},
    "window": {"window": 5},
    "wide": {"width": 2048, "inner": 6000},
}
model_of = cache(lambda name: Tiny(**MODELS[name]))


@cache
def step(name, board, count=1, *, from_start=False, only_caches=False, **options):
    model = model_of(name)
    imported = in_place(convert(trace(model, example_for(model, model.empty(count), {}))))
    CardLoop.specialize(imported.module, is_prefill=from_start)
    if only_caches:
        leave_out_logits(imported.module)
    return api.from_imported(imported, CardOptions(target=board, device="sim", **options), from_torch=True)


def prefill(name, board, **options):
    return step(name, board, PROMPT, from_start=True, only_caches=True, **options)


def names_in(program):
    return [op.name for op in entries(program._artifact.module)[0].body.block.ops]


def on_host(program):
    return {each.op for each in summary_of(program._artifact.module).host_ops}


def prompts():
    """The users' lengths differ, so the first one's cache has padding that it must overwrite and not see."""
    tokens = torch.randint(VOCABULARY, (USERS, PROMPT), generator=torch.Generator().manual_seed(1)).int()
    return tokens, torch.tensor([30, PROMPT - 1]).int()


def start(model):
    """The state before the prefill, and all but the caches of the state after it."""
    tokens, lengths = prompts()
    last = tokens.gather(1, lengths[:, None].long())
    return [tokens, *model.empty(PROMPT)[1:]], [last, lengths[:, None].clone(), lengths, model.empty(1)[3]]


def assert_close(actual, expected):
    assert correlation(actual.numpy(), expected.numpy()) >= 0.99
    assert relative_error(actual.numpy(), expected.numpy()) <= 0.05


def assert_generates(model, states):
    tokens, lengths = prompts()
    texts = [row[: length + 1] for row, length in zip(tokens, lengths, strict=True)]
    for chosen, places, positions, logits in states:
        assert_close(logits, torch.stack([model.without_cache(text) for text in texts]))
        assert places.flatten().tolist() == positions.tolist() == [len(text) for text in texts]
        assert torch.equal(logits.gather(1, chosen.long()), logits.amax(1, keepdim=True))
        texts = [torch.cat(pair) for pair in zip(texts, chosen, strict=True)]


@pytest.mark.parametrize(("name", "hoisted"), [("plain", False), ("ragged", False), ("window", True)])
def test_simulated(name, hoisted):
    (before, after), decode, states = start(model_of(name)), step(name, "n150"), []
    prefill(name, "n150")(*before)
    for _ in range(3):
        decode(*after, *before[state.CACHES :])
        states.append([x.clone() for x in after])
    assert_generates(model_of(name), states)
    assert ("host.visible" in on_host(decode)) == hoisted
    assert "ttnn.paged_update_cache" in names_in(decode)


def test_a_decode_step_stays_on_the_card(board):
    names = set(names_in(program := step("plain", board)))
    assert {op.name for op in (ttnn.UpdateCache, ttnn.DecodeAttention, ttnn.PlusOne, ttnn.Argmax)} <= names
    assert not {"func.call", ttnn.ToDevice.name, ttnn.FromDevice.name} & names
    assert "paged_update_cache" in str(program.report())


def test_a_prefill_stays_on_the_card(board):
    assert {"func.call", ttnn.FillCache.name, ttnn.FromDevice.name} & {*names_in(prefill("plain", board))} == {
        ttnn.FillCache.name
    }


def test_from_the_start_tokens_see_only_each_other():
    model, program = model_of("plain"), step("plain", "n150", PROMPT, from_start=True)
    program(*(before := start(model)[0]))
    assert_close(before[state.LOGITS], torch.stack([model.without_cache(row) for row in prompts()[0]]))
    assert "is_causal=True" in program.ir("python")


def test_several_tokens_at_a_position_go_through_the_host():
    model, program, tokens = model_of("plain"), step("plain", "p150", 3), prompts()[0]
    given = model.empty(3)
    for first in (0, 3):
        given[state.TOKENS].copy_(tokens[:, first : first + 3])
        program(*given)
    assert_close(given[state.LOGITS], torch.stack([model.without_cache(row[:6]) for row in tokens]))
    assert {"host.write_cache", "host.visible", "host.advance"} <= on_host(program)


def test_more_users_than_cores_go_through_the_host():
    model, program = model_of("plain"), step("plain", replace(BOARDS["n150"], columns=1, rows=1))
    program(*(given := model.empty(1)))
    assert_close(given[state.LOGITS][0], model.without_cache(torch.tensor([0])))
    assert on_host(program) >= {"host.write_cache", "host.decode_attention"}


def test_positions_advance_after_their_readers():
    def eagerly(graph):
        numbers = range(len(graph.ops))
        return replace(scattered(0)(graph), order=sorted(numbers, key=lambda n: graph.ops[n].name != ttnn.PlusOne.name))

    lowered = step("plain", "n150", policy=eagerly)._artifact
    main = entries(lowered.module.clone())[0]
    replay(main, lowered.options)
    advance = next(op for op in main.body.block.ops if isinstance(op, ttnn.PlusOne))
    advance.detach()
    main.body.block.insert_op_before(advance, main.body.block.first_op)
    with pytest.raises(InvalidIRError, match="has been overwritten"):
        replay(main, lowered.options)


def test_a_traced_step_is_one_trace():
    text = step("plain", "n150", trace=True).ir("python")
    assert (text.count("traces.run("), text.count("traces.upload(")) == (1, 0)


def test_only_large_weights_are_sharded_and_the_prefill_shares_them():
    decode, before = step("wide", "n150"), prefill("wide", "n150")
    assert decode.ir("python").count("DRAMShardedProgramConfig") == 1
    assert "DRAM_SHARDS" in before.ir("python")
    assert "DRAM_SHARDS" not in step("plain", "n150").ir("python")
    assert {*before._artifact.source.fingerprints.values()} <= {*decode._artifact.source.fingerprints.values()}


@needs_ttnn
def test_ttnn_allocates_as_planned(board):
    programs = [step("plain", board), prefill("plain", board)]
    if board == "n150":
        programs += [step("wide", board), prefill("wide", board)]
    with Judge(BOARDS[board].architecture) as judge:
        assert [compare(each._artifact, judge).faults for each in programs] == [[]] * len(programs)


GENERATE = """
import torch, ttnn
from decode import model as decode
from prefill import model as prefill

def uploaded(module, tensors):
    return [module.upload(x, device, *how) for x, how in zip(tensors, module.RESIDENT.values())]

before, after = torch.load("state.pt")
device = decode.open_device()
filled = prefill.Model(device).run(dict(zip(prefill.RESIDENT, uploaded(prefill, before))))
model, kept, states = decode.Model(device), [*uploaded(decode, after), *filled[len(after) :]], []
for _ in range(3):
    model.run(dict(zip(decode.RESIDENT, kept)))
    states.append([decode.download(x, like.shape, like.dtype) for x, like in zip(kept, after)])
torch.save(states, "states.pt")
ttnn.close_device(device)
"""


@pytest.mark.skipif(not SIMULATED, reason="TT_METAL_SIMULATOR is not set")
@pytest.mark.parametrize("name", MODELS)
def test_on_tenstorrents_simulator(name, tmp_path):
    step(name, SIMULATED).emit(tmp_path / "decode")
    prefill(name, SIMULATED).emit(tmp_path / "prefill")
    torch.save(start(model_of(name)), tmp_path / "state.pt")
    command, environment = [interpreter(), "-c", GENERATE], os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    if "UnsupportedFunctionality: tensix_sfpgt: lreg_dest=9" in done.stdout + done.stderr:
        pytest.skip("Tenstorrent's simulator lacks Blackhole's comparison with a constant register")
    assert done.returncode == 0, (done.stdout + done.stderr)[-2000:]
    assert_generates(model_of(name), torch.load(tmp_path / "states.pt"))
