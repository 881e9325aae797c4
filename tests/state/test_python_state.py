"""A program follows the Python around its model, or refuses what it cannot repeat."""

import collections
import contextlib
import ctypes
import dataclasses
import functools
import gc
import itertools
import os
import queue
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import distributions, nn, randn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

import tilewright as tw

GAIN = 1.0
FLAGS = types.ModuleType("flags")


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Settings:
    shared = 1.0

    def __init__(self):
        self.nested, self.table = {"gains": [1.0, 1.0]}, np.ones(4, np.float32)
        self.slotted, self.local, self.names = Slotted(), threading.local(), {"a"}

    @property
    def gain(self):
        return self.nested["gains"][1] * self.slotted.gain * self.shared * getattr(self.local, "gain", 1)


def outside(x, power=1):
    return x**power * GAIN * getattr(FLAGS, "gain", 1) * float(os.environ.get("TEST_GAIN", 1))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.act, self.settings = nn.Linear(4, 4), nn.LeakyReLU(0.5), Settings()
        self.gain_1, self.pair, self.extra, self.idle = 1.0, (torch.ones(4), 1), None, 0
        self.branches = nn.ModuleDict({"a": nn.Tanh(), "b": nn.Sigmoid()})

    def forward(self, x):
        y = self.act(self.layer(x)) * self.settings.gain * torch.tensor(self.settings.table) * self.pair[0]
        y = y * getattr(self, f"gain_{self.pair[1]}") + (0 if self.extra is None else self.extra)
        for name in sorted(self.settings.names):
            y = self.branches[name](y)
        return outside(y + hasattr(self, "added"))


class Halved(nn.Module):
    def forward(self, x):
        return x / 2


CHANGES = {
    "a number": lambda m, _: setattr(m.act, "negative_slope", 0.1),
    "a module": lambda m, _: setattr(m, "act", nn.Tanh()),
    "a module's class": lambda m, _: setattr(m.act, "__class__", nn.Tanh),
    "a module's forward": lambda m, _: setattr(m.act, "forward", torch.neg),
    "a class's forward": lambda m, patch: patch.setattr(nn.LeakyReLU, "forward", lambda _, x: -x),
    "a function of torch's": lambda m, patch: patch.setattr(F, "leaky_relu", lambda x, *_: -x),
    "a hook": lambda m, _: m.layer.register_forward_hook(lambda *args: -args[2]),
    "a hook before": lambda m, _: m.register_forward_pre_hook(lambda _, args: -args[0]),
    "a hook on all modules": lambda m, patch: patch.setitem(
        nn.modules.module._global_forward_hooks, -1, lambda *a: -a[2]
    ),
    "pruning": lambda m, _: prune.l1_unstructured(m.layer, "weight", 0.5),
    "a parametrization": lambda m, _: parametrize.register_parametrization(m.layer, "weight", Halved()),
    "a parameter removed": lambda m, _: setattr(m.layer, "bias", None),
    "None to a tensor": lambda m, _: setattr(m, "extra", torch.ones(4)),
    "a new attribute": lambda m, _: setattr(m, "added", None),
    "an attribute of a computed name": lambda m, _: setattr(m, "gain_1", 3.0),
    "a tensor in a tuple": lambda m, _: setattr(m, "pair", (torch.arange(4.0), 1)),
    "deep in an object": lambda m, _: m.settings.nested["gains"].__setitem__(1, 3.0),
    "a list of other data": lambda m, _: m.settings.nested.__setitem__("gains", [1.0, 3.0]),
    "a slot": lambda m, _: setattr(m.settings.slotted, "gain", 3.0),
    "a class's attribute": lambda m, patch: patch.setattr(Settings, "shared", 3.0),
    "a thread's own": lambda m, _: setattr(m.settings.local, "gain", 3.0),
    "a set": lambda m, _: m.settings.names.add("b"),
    "an array": lambda m, _: m.settings.table.__setitem__(2, 3),
    "a global": lambda m, patch: patch.setitem(globals(), "GAIN", 3.0),
    "a module's variable": lambda m, patch: patch.setattr(FLAGS, "gain", 3.0, raising=False),
    "a default": lambda m, patch: patch.setattr(outside, "__defaults__", (2,)),
    "the environment": lambda m, patch: patch.setenv("TEST_GAIN", "3"),
}


def traces(program):
    return len(program._programs.kept)


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_change_is_followed(name, monkeypatch):
    model, x = Model(), randn(3, 4)
    program, before = tw.compile(model, x), model(x)
    assert_close(program(x), before)
    CHANGES[name](model, monkeypatch)
    results = [program(x), program(x)]
    assert not torch.allclose(model(x), before)
    assert_close(results, [model(x)] * 2)
    assert traces(program) == 2


@torch.no_grad()
def test_what_makes_no_difference_is_not_traced_again():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.5)), randn(3, 4)
    program = tw.compile(model, x)
    model.iteration, model[0].weight, model[1].negative_slope = 7, nn.Parameter(randn(4, 4)), float("0.5")
    model.register_forward_hook(print).remove()
    assert_close(program(x), model(x))
    assert traces(program) == 1


@torch.no_grad()
def test_each_state_is_traced_once():
    model, x = Model(), randn(3, 4)
    program = tw.compile(model, x)
    for gain in (2.0, 1.0, 2.0, 1.0):
        model.settings.nested["gains"] = [1.0, gain]
        assert_close(program(x), model(x))
    assert traces(program) == 2


def test_a_closure_and_a_partial():
    gain, x = 1.0, randn(3)
    keywords = functools.partial(lambda x, shift: x * gain + shift["by"], shift=(shift := {"by": 0}))
    program = tw.compile(keywords, x)
    gain, shift["by"] = 2.0, 5
    assert_close(program(x), x * 2 + 5)


def by_a_cache(maxsize, is_warm):
    settings = functools.lru_cache(maxsize)(lambda: types.SimpleNamespace(gain=2.0))
    settings() if is_warm else None
    return (lambda x: x * settings().gain), lambda: setattr(settings(), "gain", 3.0)


def by_a_cleared_cache():
    given = [2.5]
    gain = functools.cache(lambda: given[0])
    gain()
    return (lambda x: x * gain()), lambda: (given.insert(0, 3.5), gain.cache_clear())


def by_a_pattern():
    def forward(x):
        match settings:
            case Slotted(gain):
                return x * gain

    settings = Slotted(2.0)
    return forward, lambda: setattr(settings, "gain", 3.0)


def by_an_order():
    layers = collections.OrderedDict(a=torch.exp, b=torch.neg)
    return (lambda x: functools.reduce(lambda y, layer: layer(y), layers.values(), x)), lambda: layers.move_to_end("a")


def by_a_weights_attribute(is_replaced):
    def change():
        layer.bias = nn.Parameter(layer.bias.clone()) if is_replaced else layer.bias
        layer.bias.gain = 3.0

    layer = nn.Linear(3, 3)
    return (lambda x: layer(x) * getattr(layer.bias, "gain", 1)), change


def by_equal_functions(body="x * GAIN"):
    first, second = ({"GAIN": 2.0, "__name__": "layers"} for _ in range(2))
    one, other = (eval(f"lambda x: {body}", each) for each in (first, second))
    return (lambda x: one(x) + other(x)), lambda: second.update(GAIN=3.0)


def by_an_item():
    settings = {"gain": 2.0}
    return (lambda x: x * settings["gain"] + settings.get("shift", 0)), lambda: settings.update(shift=1)


def by(read, change, make):
    def route():
        held = make()
        return (lambda x: x * read(held)), lambda: change(held)

    return route


def setting(name):
    return lambda held: setattr(held, name, 3.0)


class Trainer:
    def __init__(self):
        self.gain_1, self.proxy, self.parts = 2.0, weakref.proxy(self), {"loss": [self]}


def by_a_decorator(decorate):
    settings = types.SimpleNamespace(gain=2.0)
    return decorate(lambda x: x * settings.gain), lambda: setattr(settings, "gain", 3.0)


def by_a_scheduler():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return (lambda x: x * optimizer.param_groups[0]["lr"] + scheduler.last_epoch), scheduler.step


def by_a_proxy():
    proxy = (trainer := Trainer()).proxy
    return (lambda x: x * proxy.gain_1), lambda: setattr(trainer, "gain_1", 3.0)


def by_a_computed_name():
    parts, number = (trainer := Trainer()).parts, 1
    return (lambda x: x * getattr(parts["loss"][0], f"gain_{number}")), lambda: setattr(trainer, "gain_1", 3.0)


ROUTES = {
    "autocast's decorator": functools.partial(by_a_decorator, torch.autocast("cpu", enabled=False)),
    "vmap": functools.partial(by_a_decorator, torch.vmap),
    "a scheduler": by_a_scheduler,
    "a weak proxy": by_a_proxy,
    "a computed name in a container": by_a_computed_name,
    "a C number": by(lambda held: held.value, setting("value"), lambda: ctypes.c_double(2)),
    "a dict's view": by(lambda held: sum(held), lambda held: gc.get_referents(held)[0].update(b=3), {"a": 2}.values),
    **{f"a cache of {n}, {warm}": functools.partial(by_a_cache, n, warm) for n in (None, 4) for warm in (False, True)},
    "a cleared cache": by_a_cleared_cache,
    "a pattern": by_a_pattern,
    "an order": by_an_order,
    "a weight's new attribute": functools.partial(by_a_weights_attribute, False),
    "a new weight's attribute": functools.partial(by_a_weights_attribute, True),
    "equal functions": by_equal_functions,
    "globals()": functools.partial(by_equal_functions, "x * globals()['GA' + 'IN']"),
    "an item that was absent": by_an_item,
}


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("name", ROUTES)
@torch.no_grad()
def test_state_is_followed_by_any_route(name):
    (forward, change), x = ROUTES[name](), randn(3)
    before = (program := tw.compile(forward, x))(x)
    change()
    assert_close(program(x), forward(x))
    assert not torch.allclose(before, forward(x))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_import_within_a_function(is_loaded, tmp_path, monkeypatch):
    (package := tmp_path / f"layers_{is_loaded}").mkdir()
    (package / "__init__.py").write_text("def forward(x):\n    from .settings import GAIN\n    return x * GAIN")
    (package / "settings.py").write_text("GAIN = 2.0")
    monkeypatch.syspath_prepend(tmp_path)
    forward, x = __import__(package.name).forward, randn(3)
    forward(x) if is_loaded else None
    program = tw.compile(forward, x)
    sys.modules[f"{package.name}.settings"].GAIN = 3.0
    assert_close(program(x), x * 3)


def test_what_another_thread_writes_meanwhile_stays():
    def serve():
        while not done.is_set():
            shared["served"] += 1
            server.size += 1
            counted.append(time.sleep(0.001))

    shared, server, counted = {"gain": 2.0, "served": 0}, types.SimpleNamespace(size=0, shift=1), []
    done, x = threading.Event(), randn(3)
    (thread := threading.Thread(target=serve)).start()
    try:
        program = tw.compile(lambda x: x * shared["gain"] + server.shift + x.size(0), x)
    finally:
        done.set(), thread.join()
    assert shared["served"] == server.size == len(counted) > 0
    assert_close(program(x), x * 2 + 4)


def test_a_number_that_keeps_changing_is_named():
    settings, x = {"gain": 0.0}, randn(3)
    program = tw.compile(lambda x: x * settings["gain"], x)
    with pytest.warns(UserWarning, match=r"settings\.gain has changed"):
        for settings["gain"] in range(1, 10):
            assert_close(program(x), x * settings["gain"])


@torch.no_grad()
def test_the_mode_of_a_model():
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()), randn(8, 4)
    training = tw.compile(model, x)
    evaluating = tw.compile(model.eval(), x)
    assert_close([training(x), evaluating(x)], [model(x)] * 2)
    model.train()
    with pytest.raises(tw.Error, match=r"(?s)compiled in eval mode.*model\.eval\(\)"):
        evaluating(x)
    assert model[0].num_batches_tracked == 0 and (training(x) == 0).any() and model[0].num_batches_tracked == 1


@torch.no_grad()
def test_the_mode_of_a_module_that_came_later():
    model, x = nn.Sequential(nn.Tanh()).eval(), randn(8)
    program = tw.compile(model, x)
    model.append(nn.Dropout().eval())
    assert_close(program(x), x.tanh())
    model[1].train()
    with pytest.raises(tw.Error, match="the module 1 is now training"):
        program(x)


@torch.no_grad()
def test_autocast_and_the_default_type():
    model, x = nn.Linear(4, 4), randn(3, 4)
    program = tw.compile(function := lambda x: (model(x), torch.ones(2) / 3), x)
    for enabled in (True, False):
        with torch.autocast("cpu", enabled=enabled):
            assert_close(program(x), function(x))
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(program(x), function(x))
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_adapter_under_a_generator():
    import peft

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.5)
    )
    for name in "ab":
        model.add_adapter(peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False), name)
    ids, call, seen = torch.tensor([[5, 9, 11]]), {"max_new_tokens": 6, "do_sample": False}, []
    generator = tw.compile_generator(model.eval(), 32)
    for name in "aba":
        model.set_adapter(name)
        seen.append(model.generate(ids, **call).tolist())
        assert generator(ids, **call).tolist() == seen[-1]
    assert seen[0] != seen[1]


class Doing(nn.Module):
    def __init__(self, action):
        super().__init__()
        self.action, self.count, self.log, self.h, self.first = action, 0, [], None, True
        self.ticks, self.array, self.queue = itertools.count(), np.zeros(1), collections.deque(maxlen=3)
        self.draws, self.table, self.large = np.random.default_rng(0), torch.zeros(0), np.zeros(1 << 15)

    def forward(self, x):
        found = self.action(self, x)
        return x if found is None else x + found


def recur(self, x):
    self.h = x if self.h is None else self.h + x
    return self.h


def previous(self, x):
    before, self.h = x if self.h is None else self.h, x
    return before


def once(self, x):
    was, self.first = self.first, False
    return int(was)


def noise_once(self, x):
    self.h = torch.randn(3) if self.h is None else self.h
    return self.h


def lazy_counter(self, x):
    self.h = torch.zeros(()) if self.h is None else self.h
    self.h += 1


def caught(action):
    def attempt(self, x):
        with contextlib.suppress(Exception):
            action(x)

    return attempt


REFUSED = {
    "a counter": (lambda self, x: setattr(self, "count", self.count + 1), "changes count at each call"),
    "a global counter": (lambda self, x: globals().__setitem__("GAIN", GAIN + 1), "changes GAIN"),
    "a log": (lambda self, x: self.log.append(x), r"changes log\.1"),
    "a queue": (lambda self, x: self.queue.append(1), "changes queue"),
    "an array": (lambda self, x: self.array.__iadd__(1).size, "changes array"),
    "an array as a tensor": (lambda self, x: torch.from_numpy(self.array).add_(1), "writes a NumPy array"),
    "a tensor that grows": (lambda self, x: setattr(self, "table", torch.cat([self.table, x])), "table"),
    "state that starts as None": (recur, "reads h and then assigns it"),
    "the last argument": (previous, "reads h and then assigns it"),
    "a first call that differs": (once, "reads first and then assigns it"),
    "noise that is kept": (noise_once, "reads h and then assigns it"),
    "a counter made on first use": (lazy_counter, "reads h and then assigns it"),
    "an iterator": (lambda self, x: next(self.ticks), "advances the iterator ticks"),
    "random": (lambda self, x: int(random.random() > 2), "Python random numbers"),
    "numpy's random": (lambda self, x: np.random.rand(), "Python random numbers"),
    "a numpy generator": (lambda self, x: self.draws.normal(), "Python random numbers"),
    "a new numpy generator": (lambda self, x: np.random.default_rng().normal(), "Python random numbers"),
    "the clock": (lambda self, x: int(time.time()) // 3600, "reads the clock"),
    "a new Python generator": (lambda self, x: random.Random().random(), "Python random numbers"),
    "an iterator passed on": (lambda self, x: (lambda source: next(source) + 0)(self.ticks), "advances the iterator"),
    "a large array": (lambda self, x: self.large.__iadd__(1).size, "changes large"),
    "a queue of threads": (lambda self, x: queue.SimpleQueue().put(x), "uses a queue"),
    "an error that is caught": (caught(lambda x: x.numpy()), "numpy"),
    "a branch that is caught": (caught(lambda x: bool(x.sum() > 0)), "depends on a tensor's values"),
    "a number's branch that is caught": (caught(lambda x: bool(x.sum().item() > 0)), "catches the error"),
    "an argument's grad": (lambda self, x: x.grad, "an argument's grad"),
    "a thread": (lambda self, x: threading.Thread(target=x.neg).start(), "on another thread"),
    "a profiler": (lambda self, x: sys.setprofile(None), "starts a profiler"),
    "a seed": (lambda self, x: torch.manual_seed(3) and 0, "seeds torch"),
    "a seeded generator": (lambda self, x: torch.rand(3, generator=torch.Generator().manual_seed(1)), "seeds"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_repeated_is_refused_and_leaves_no_trace(name):
    def state():
        own = model.count, model.log, model.h, model.first, repr(model.ticks), list(model.array), list(model.queue)
        draws = random.getstate(), np.random.get_state()[1:3], model.draws.bit_generator.state
        return repr((own, GAIN, model.table, model.large.sum(), draws, torch.get_rng_state().sum()))

    model, x = Doing(REFUSED[name][0]), torch.ones(3)
    before = state()
    with pytest.raises(tw.Error, match=f"(?s){REFUSED[name][1]}.*torch.compile"):
        tw.compile(model, x)
    assert state() == before


@pytest.mark.parametrize("dynamic", [None, [{0: torch.export.Dim("rows")}]])
def test_what_a_call_assigns_is_stored(dynamic, tmp_path):
    def keep(self, x):
        self.h, self.first, self.count = {"doubled": x * 2}, False, x.shape[0]

    model, seen = Doing(keep), {}
    model.register_forward_hook(lambda module, args, result: seen.__setitem__("result", result + 1))
    program = tw.compile(model, randn(3), dynamic_shapes=dynamic)
    assert (model.h, model.first, seen) == (None, True, {})
    for x in (randn(3), randn(5 if dynamic else 3)):
        assert_close((program(x), model.h, seen), (x, {"doubled": x * 2}, {"result": x + 1}))
        assert (model.first, model.count) == (False, len(x))
    assert traces(program) == 1
    program.save(tmp_path / "model.tw")
    assert_close(tw.load(tmp_path / "model.tw")(x), x)


@pytest.mark.parametrize("saved", [False, True])
def test_what_a_call_assigns_in_its_arguments(saved, tmp_path):
    def advance(x, state, log):
        state["h"], state["inner"].last = state["h"] + x, x * 2
        log.append(x.sum())
        return state["h"] * 1

    def fresh():
        return {"h": torch.zeros(3), "inner": types.SimpleNamespace(last=torch.zeros(3))}

    x, state = torch.ones(3), fresh()
    program = tw.compile(advance, (x, fresh(), []))
    if saved:
        program.save(tmp_path / "model.tw")
        program = tw.load(tmp_path / "model.tw")
    for count in (1, 2):
        assert_close(program(x, state, log := []), x * count)
        assert_close((state["h"], state["inner"].last, log), (x * count, x * 2, [x.sum()]))


def test_each_generator_seeds_its_own_draws():
    first, second, x = torch.Generator(), torch.Generator(), torch.zeros(50)

    def draw(x):
        return x + torch.randn(50, generator=first), x.clone().uniform_(generator=second), torch.rand_like(x)

    def seeded(*seeds):
        first.manual_seed(seeds[0]), second.manual_seed(seeds[1]), torch.manual_seed(seeds[2])
        return program(x)

    program = tw.compile(draw, x)
    base = seeded(1, 1, 1)
    for seeds in ((2, 1, 1), (1, 2, 1), (1, 1, 2)):
        assert list(map(torch.equal, seeded(*seeds), base)) == [seed == 1 for seed in seeds]
    assert not any(map(torch.equal, program(x), program(x)))


@pytest.mark.parametrize(
    "keywords", [{}, {"target": "n150", "dynamic_shapes": [{1: torch.export.Dim("n")}], "device": "sim"}]
)
def test_a_gradient_is_never_cut_silently(keywords):
    x = randn(2, 3, requires_grad=True)
    program = tw.compile(lambda x: (x * 2, x.argmax(0)), x, **keywords)
    with pytest.raises(tw.Error, match=r"(?s)no derivative.*torch\.compile"):
        (x + program(x)[0]).sum().backward()
    with torch.no_grad():
        assert not program(x)[0].requires_grad
    with torch.autograd.forward_ad.dual_level(), pytest.raises(tw.Error, match="tangent"):
        program(torch.autograd.forward_ad.make_dual(x.detach(), torch.ones(2, 3)))


def test_a_write_to_what_needs_a_gradient_is_refused():
    program = tw.compile(lambda x: x.mul_(2), randn(3))
    with pytest.raises(tw.Error, match="needs a gradient"):
        program(randn(3, requires_grad=True) + 1)


def test_an_iterator_in_a_loop_is_refused():
    gains = itertools.cycle([1, 2, 3])
    with pytest.raises(tw.Error, match="advances the iterator gains"):
        tw.compile(lambda x: [x * gain for _, gain in zip("ab", gains, strict=False)], randn(3))


def remember(self, x):
    self.h, self.table = self.table, x * 2
    return self.table - self.h


def choose(self, x):
    self.h = self.log[self.count]
    return self.h


def anchor(self, x):
    self.h = self.weight.detach().clone() if self.h is None else self.h
    return self.weight - self.h


@pytest.mark.parametrize("action", [remember, choose, anchor])
@torch.no_grad()
def test_a_model_is_left_as_its_eager_twin_is(action):
    def run(prepare):
        torch.manual_seed(0)
        model = Doing(action)
        model.table, model.log, model.weight = randn(3), list(randn(3, 3)), nn.Parameter(randn(3))
        function = prepare(model)
        for model.count in range(3):
            yield function(randn(3)), model.h.clone()
            model.weight += 1

    assert_close(list(run(lambda model: tw.compile(model, torch.ones(3)))), list(run(lambda model: model)))


@pytest.mark.parametrize("key", [lambda module: module, lambda module: id(module)])
@torch.no_grad()
def test_a_hook_that_files_by_module(key):
    model, seen, x = nn.Sequential(nn.Tanh()), {}, randn(3)
    model[0].register_forward_hook(lambda module, _, result: seen.update({key(module): result}))
    tw.compile(model, x)(x)
    assert_close(seen[key(model[0])], x.tanh())


def test_eager_calls_in_between_cause_no_trace():
    model, x = Doing(lambda self, x: setattr(self, "h", [x + 1, x + 2])), randn(3)
    program = tw.compile(model, x)
    for _ in range(3):
        assert_close((program(x), model.h), (x, [x + 1, x + 2]))
        model(x * 2)
    assert traces(program) == 1


@torch.no_grad()
def test_a_program_in_its_own_model():
    model, x = nn.Linear(3, 3), randn(3)
    expected, model.forward = model(x), (program := tw.compile(model, x))
    assert_close(model(x), expected)
    model.forward = lambda x: program(x) + 0
    with pytest.raises(tw.Error, match="calls a program"):
        model(x)


def test_a_program_under_dynamo():
    program = tw.compile(torch.nn.Tanh(), x := randn(3))
    assert_close(torch.compile(lambda x: program(x) * 2, backend="eager")(x), x.tanh() * 2)


def test_the_order_and_classes_of_containers():
    def join(parts):
        return torch.cat(list(parts.values()) if isinstance(parts, dict) else parts) * isinstance(parts, dict | list)

    a, b = randn(2), randn(2)
    for first, other in ({"a": a, "b": b}, {"b": b, "a": a}), ([a, b], (a, b)):
        program = tw.compile(join, (first,))
        assert_close([program(other), program(first)], [join(other), join(first)])


def test_an_argument_of_another_class():
    normal, laplace = (kind(randn(2), torch.ones(2)) for kind in (distributions.Normal, distributions.Laplace))
    with pytest.raises(tw.Error, match="must be a Normal"):
        tw.compile(lambda d: d.entropy(), (normal,))(laplace)


def test_an_arguments_class_and_attributes():
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        gain = 2.0

    program = tw.compile(function := lambda batch: batch.x * batch.gain, (batch := Batch(randn(3)),))
    Batch.gain = 3.0
    assert_close(program(batch), batch.x * 3)
    batch.gain = 4.0
    with pytest.raises(tw.Error, match=r"reads batch\.gain"):
        tw.compile(function, (batch,))


def test_an_argument_that_is_assigned_under_another_name():
    def forward(first, second):
        first["h"] = first["h"] + 1
        return second["h"] + own["h"]

    own, given = {"h": randn(3)}, {"h": randn(3)}
    program = tw.compile(forward, (given, dict(given)))
    for arguments in (given, given), (own, given):
        with pytest.raises(tw.Error, match="assigns within first, which it also has"):
            program(*arguments)


def test_code_that_the_model_makes():
    def forward(x):
        exec("y = [x * n for n in (1, settings.gain)][1]", names := {"x": x, "settings": settings})
        return names["y"]

    settings, x = types.SimpleNamespace(gain=2), randn(3)
    program = tw.compile(forward, x)
    settings.gain = 3
    assert_close(program(x), x * 3)


def test_pythons_max_of_nan():
    def forward(x):
        return max(x[0], x[1]), min(x[1], x[0])

    x = torch.tensor([1, torch.nan])
    assert_close(tw.compile(forward, x)(x), forward(x), equal_nan=True)
