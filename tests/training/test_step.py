"""`compile_step` against eager PyTorch's training."""

import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randint, randn
from torch.optim import SGD, Adam, AdamW, lr_scheduler
from training.tasks import OPTIMIZERS, TASKS, Task, Twins, assert_same, mlp, resnet, snapshot

import tilewright as tw


@pytest.mark.sample("mlp-adam", "resnet-sgd", "transformer-adamw")
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("task", TASKS)
def test_twenty_steps_follow_eager(task, optimizer):
    Twins(TASKS[task](), OPTIMIZERS[optimizer]).train(20, atol=1e-3)


FORMS = {
    "plain": partial(SGD, lr=0.1),
    "nesterov": partial(SGD, lr=0.1, momentum=0.8, nesterov=True, weight_decay=0.1),
    "dampened": partial(SGD, lr=0.1, momentum=0.8, dampening=0.3, maximize=True),
    "decayed": partial(Adam, lr=1e-2, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.1, maximize=True),
    "amsgrad": partial(AdamW, lr=torch.tensor(1e-2), betas=(0.0, 0.5), eps=1e-4, amsgrad=True),
    "fused": partial(AdamW, lr=1e-2, eps=1e-4, fused=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_leaves_eagers_state(form):
    Twins(mlp(), FORMS[form]).train(4).assert_alike()


@pytest.mark.parametrize("limits", [{"clip_grad_norm": 0.1}, {"clip_grad_norm": 100.0, "clip_grad_value": 0.01}])
def test_clipping(limits):
    Twins(mlp(), **limits).train().assert_alike()


def test_groups_and_frozen_parameters():
    def optimizer_for(model):
        groups = [{"params": [model[0].weight, model[0].bias], "momentum": 0.5}, {"params": [model[2].bias], "lr": 1.0}]
        return SGD([*groups, {"params": [model[2].weight]}], lr=0.1)

    task = mlp()
    frozen = task.model[2].weight.requires_grad_(False).clone()
    twins = Twins(task, optimizer_for, of_model=True).train()
    assert torch.equal(task.model[2].weight, frozen)
    for model in twins.models:
        model[2].weight.requires_grad_(True)
    twins.train().assert_alike()


@pytest.mark.parametrize(("keywords", "error"), [({}, 1e-5), ({"target": "n150", "device": "sim"}, 0.02)])
def test_a_parameter_that_joins_late_counts_its_own_steps(keywords, error):
    task = mlp()
    task.model[0].requires_grad_(False)
    twins = Twins(task, partial(Adam, lr=1e-2, eps=1e-2), **keywords).train(atol=error)
    for model in twins.models:
        model[0].requires_grad_(True)
    twins.train(atol=error).assert_alike(error)


def test_a_scheduler_causes_no_compile():
    twins = Twins(mlp(), partial(AdamW, eps=1e-4))
    program, schedulers = twins.step._program, [lr_scheduler.OneCycleLR(x, 0.05, 9) for x in twins.optimizers]
    with warnings.catch_warnings(action="error"):
        for _ in range(8):
            twins.train(1)
            for each in schedulers:
                each.step()
    assert twins.step._program is program
    twins.assert_alike()


@pytest.mark.sample("cpu")
@pytest.mark.parametrize("keywords", [{}, {"target": "n150", "device": "sim"}], ids=["cpu", "card"])
@pytest.mark.parametrize("loads_first", [True, False])
def test_a_resumed_run_equals_one_that_was_not(tmp_path, keywords, loads_first):
    def started():
        task = mlp()
        optimizer = AdamW(task.model.parameters(), 1e-2)
        return task, {"model": task.model, "optimizer": optimizer, "rate": lr_scheduler.ExponentialLR(optimizer, 0.9)}

    def trained(step, parts, batches):
        losses = [(step(*batch), parts["rate"].step())[0] for batch in batches]
        step.sync()
        return losses, snapshot(parts["model"], parts["optimizer"])

    def load(parts):
        for name, state in torch.load(tmp_path / "run.pt").items():
            parts[name].load_state_dict(state)

    task, parts = started()
    batches = [task.batch() for _ in range(6)]
    step = tw.compile_step(task.model, task.loss, parts["optimizer"], batches[0], **keywords)
    trained(step, parts, batches[:3])
    torch.save({name: each.state_dict() for name, each in parts.items()}, tmp_path / "run.pt")
    whole = trained(step, parts, batches[3:])

    task, parts = started()
    load(parts) if loads_first else None
    step = tw.compile_step(task.model, task.loss, parts["optimizer"], batches[0], **keywords)
    None if loads_first else load(parts)
    assert_same(trained(step, parts, batches[3:]), whole)


def test_eager_steps_may_come_between():
    twins = Twins(mlp(), partial(Adam, eps=1e-4)).train()
    x, y = twins.task.batch()
    F.cross_entropy(twins.model(x), y).backward()
    twins.optimizers[0].step()
    twins.eager(x, y)
    twins.train().assert_alike()


def test_running_statistics_and_eval_mode():
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Linear(6, 3))
    twins = Twins(Task(model, lambda: (randn(8, 4), randint(3, (8,))))).train()
    for mode in False, True:
        for each in twins.models:
            each.train(mode)
        twins.train().assert_alike()


class Odd(nn.Module):
    """It ties two weights, leaves one unused, assigns a buffer, and has a gradient of its own making."""

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: -grad)

    def __init__(self):
        super().__init__()
        self.table, self.head, self.unused = nn.Embedding(9, 5, padding_idx=2), nn.Linear(5, 9), nn.Linear(2, 2)
        self.head.weight = self.table.weight
        self.register_buffer("seen", torch.zeros(5))

    def forward(self, tokens, extra):
        x = self.table(tokens) + extra["shift"]
        self.seen = self.seen * 0.5 + x.detach().mean(0)
        return {"logits": self.head(self.Reversed.apply(x) - self.seen)}


def test_an_odd_model():
    weights = torch.rand(9)

    def loss(result, target):
        return F.cross_entropy(result["logits"], target, weights, ignore_index=0, label_smoothing=0.1)

    task = Task(Odd(), lambda: (randint(9, (12,)), {"shift": randn(5)}, randint(9, (12,))), loss)
    twins = Twins(task, partial(AdamW, eps=1e-4))
    program = twins.step._program
    twins.train().assert_alike()
    assert twins.step._program is program


def test_a_loss_that_holds_a_parameter_and_the_models_weights():
    def run(compiled):
        torch.manual_seed(0)
        model, scale, (x, y) = nn.Linear(4, 3), nn.Parameter(torch.ones(())), (randn(5, 4), randn(5, 3))
        optimizer, weight = SGD([*model.parameters(), scale], 0.1), model.weight

        def loss(result, target):
            return F.mse_loss(result * scale, target) + weight.square().sum()

        if compiled:
            tw.compile_step(model, loss, optimizer, (x, y))(x, y)
        else:
            loss(model(x), y).backward()
            optimizer.step()
        return model.state_dict(), scale

    torch.testing.assert_close(run(True), run(False))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_types(dtype):
    task = Task(nn.Linear(6, 3).to(dtype), lambda: (randn(4, 6, dtype=dtype), randn(4, 3, dtype=dtype)), F.mse_loss)
    error = 1e-12 if dtype is torch.float64 else 0.05
    Twins(task, partial(Adam, lr=1e-2)).train(atol=error).assert_alike(error)


def test_weights_in_another_layout():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten()).to(memory_format=torch.channels_last)
    Twins(Task(model, lambda: (randn(2, 2, 4, 4), randint(12, (2,))))).train().assert_alike()


def test_dropout_is_seeded_and_has_one_mask_in_both_passes():
    def changes(seed):
        model, x = nn.Sequential(nn.Linear(1, 400, bias=False), nn.Dropout(0.25)), torch.ones(1, 1)
        weight = nn.init.ones_(model[0].weight)
        step = tw.compile_step(model, lambda y, _: y.sum(), SGD(model.parameters(), 0.75), (x, x))
        torch.manual_seed(seed)
        loss, first = step(x, x), 1 - weight.detach()
        step(x, x)
        torch.testing.assert_close(first.sum() / 0.75, loss)
        return first, 1 - first - weight.detach()

    first, second = changes(1)
    assert_same(changes(1), (first, second))
    assert 0.65 < first.mean() < 0.85
    assert not torch.allclose(first, second) and not torch.allclose(first, changes(2)[0])


def test_updates_take_no_room_of_their_own():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(8)))
    step = tw.compile_step(model, F.mse_loss, Adam(model.parameters()), (randn(8, 256), randn(8, 256)))
    assert step._program._artifact.image.main.arena_bytes < 3 * model[0].weight.nbytes


def test_no_table_of_zeros_is_kept_for_an_embeddings_gradient():
    twins = Twins(Task(nn.Embedding(5000, 32), lambda: (torch.randint(50, (6,)), randn(6, 32)), F.mse_loss)).train()
    twins.assert_alike()
    assert not twins.step._program._artifact.image.preparations


def deep():
    model = nn.Sequential(*(each for _ in range(10) for each in (nn.Linear(32, 32), nn.Tanh(), nn.Dropout(0.1))))
    return Task(model, lambda: (randn(512, 32), randn(512, 32)), F.mse_loss)


def _activation_bytes(step):
    if step._options.target == "cpu":
        return step._program._artifact.image.main.arena_bytes
    facts = step.report().to_json()
    return facts["dram_peak_bytes"] - facts["weight_bytes"]


@pytest.mark.sample("deep-cpu", "deep-card")
@pytest.mark.parametrize("keywords", [{}, {"target": "n150", "device": "sim", "policy": "dram"}], ids=["cpu", "card"])
@pytest.mark.parametrize("task", [deep, TASKS["transformer"]])
def test_a_memory_budget_is_kept_and_changes_no_value(task, keywords):
    def run(budget):
        torch.manual_seed(0)
        model, batch, loss = task()
        example = [torch.cat([x] * (1 if task is deep else 16)) for x in batch()]
        step = tw.compile_step(model, loss, SGD(model.parameters(), 0.1), example, memory_budget=budget, **keywords)
        losses = [step(*example) for _ in range(2)]
        step.sync()
        return _activation_bytes(step), (losses, model.state_dict())

    whole, values = run(None)
    less, again = run(f"{0.6 * whole / 1024:.0f} KiB")
    assert less <= 0.601 * whole
    assert_same(again, values)


def test_a_saved_step_goes_on_training(tmp_path):
    twins = Twins(mlp(), partial(Adam, lr=1e-2)).train()
    twins.step.save(tmp_path / "step.tw")
    loaded = tw.load(tmp_path / "step.tw")
    for batch in (twins.task.batch() for _ in range(3)):
        torch.testing.assert_close(loaded(*batch), twins.eager(*batch))


@pytest.mark.sample()
def test_its_ttir_reads_back():
    task = resnet()
    text = Twins(task).step.ir("ttir")
    assert "host." not in text
    assert len(tw.compile(text).inputs) > len(task.model.state_dict())


def test_a_step_of_version_3_still_loads():
    model = nn.Sequential(nn.Conv2d(1, 2, 2), nn.Flatten())
    for parameter in model.parameters():
        parameter.data = torch.linspace(-1, 1, parameter.numel()).view_as(parameter)
    loaded, optimizer = tw.load(Path(__file__).with_name("formats") / "step-v3.tw"), SGD(model.parameters(), 0.1, 0.5)
    x, y = randn(2, 1, 3, 3), randn(2, 8)
    for _ in range(4):
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        optimizer.step()
        torch.testing.assert_close(loaded(x, y), loss.detach(), atol=0, rtol=0.02)


def test_tuning_trains_nothing():
    Twins(mlp(), tune=0.5).train().assert_alike()
