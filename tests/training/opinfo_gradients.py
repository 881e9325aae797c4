"""Takes the gradients of PyTorch's own op samples with a step, against autograd. As a command, prints the share."""

import argparse
import warnings
from collections.abc import Iterator
from itertools import islice

import torch
from frontends.torch.opinfo_share import CLAIMED, RANDOM, UNINITIALISED, operators, telling_samples

import tilewright as tw

#: Each of their samples that has a gradient draws a mask.
ALWAYS_DROPS_OUT = {"nn.functional.multi_head_attention_forward"}


class Trained(torch.nn.Module):
    """A sample whose differentiable tensors are parameters. It gives a weighted sum of the results."""

    def __init__(self, sample):
        super().__init__()
        self.sample, self.is_trained = sample, [x.requires_grad for x in sample.tensors]
        self.trained = torch.nn.ParameterList(x.detach().clone() for x in sample.tensors if x.requires_grad)
        self.others = [x.clone() for x in sample.tensors if not x.requires_grad]

    def results(self, others):
        trained, others = iter(self.trained), iter(others)
        results = self.sample(*(next(trained) if each else next(others).clone() for each in self.is_trained))
        return [y for y in results if torch.is_tensor(y) and y.requires_grad]

    def forward(self, others, weights):
        return sum((y * weight).sum() for y, weight in zip(self.results(others), weights, strict=True))


def gradients(sample):
    """Ours and eager's, or None if eager has none to compare with."""
    model = Trained(sample)
    try:
        weights = [torch.randn(y.shape, dtype=y.dtype) for y in model.results(model.others)]
        expected = torch.autograd.grad(model(model.others, weights), [*model.trained], allow_unused=True)
    except Exception:
        return None
    if sample.is_random() or not any(each is not None and each.numel() for each in expected):
        return None
    # After one step, the momentum is the gradient itself.
    optimizer, batch = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5), (model.others, weights, torch.zeros(()))
    tw.compile_step(model, torch.add, optimizer, batch)(*batch)
    return [optimizer.state[x].get("momentum_buffer") for x in model.trained], list(expected)


def outcomes(name) -> Iterator[str | None]:
    """For each sample that has a gradient to compare, in a seeded order: why it fails, or None."""
    for sample, _ in telling_samples(name, "float32", requires_grad=True):
        try:
            with warnings.catch_warnings(action="ignore"):
                if (pair := gradients(sample)) is None:
                    continue
            for ours, theirs in zip(*pair, strict=True):
                scale = 1 if theirs is None or not theirs.numel() else max(1, theirs.nan_to_num(0, 0, 0).abs().max())
                torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5 * float(scale), equal_nan=True)
        except Exception as error:
            yield f"{type(error).__name__}: {' '.join(str(error).split())[:300]} on {sample.description[:300]}"
        else:
            yield None


def differentiable():
    return [
        name
        for name in CLAIMED
        if name not in UNINITIALISED | RANDOM | ALWAYS_DROPS_OUT
        and torch.float32 in operators()[name].supported_backward_dtypes("cpu")
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the ops to run (default: the claimed ones that have a gradient)")
    parser.add_argument("--limit", type=int, help="the most samples for each op (default: all)")
    options, passed, tried, ops = parser.parse_args(), 0, 0, 0
    for name in options.names or differentiable():
        results = list(islice(outcomes(name), options.limit))
        if failures := [failure for failure in results if failure]:
            print(f"{name} fails {len(failures)} of {len(results)}: {failures[0]}", flush=True)
        passed, tried, ops = passed + len(results) - len(failures), tried + len(results), ops + bool(results)
    print(f"\n{passed:,} of {tried:,} samples of {ops} ops pass: {passed / max(tried, 1):.1%}")


if __name__ == "__main__":
    main()
