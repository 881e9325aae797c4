"""Trains a small CNN on scikit-learn's digits, on the CPU and on a card, and plots the loss.

The images are Alpaydin and Kaynak's Optical Recognition of Handwritten Digits, from the UCI repository.
It needs scikit-learn and matplotlib.
"""

import argparse
import math
import sys

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tilewright as tw

BATCH, EPOCHS, GOAL = 64, 8, 0.95


def digits():
    data = load_digits()
    images, labels = torch.tensor(data.images, dtype=torch.float32).unsqueeze(1) / 16, torch.tensor(data.target)
    return train_test_split(images, labels, test_size=0.2, random_state=0, stratify=labels)


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Dropout(0.1), nn.Linear(128, 10))


def train(target):
    """Gives each step's loss, and the share of the held-out images that the model gets right."""
    torch.manual_seed(0)
    images, test_images, labels, test_labels = digits()
    batches = DataLoader(TensorDataset(images, labels), BATCH, shuffle=True, drop_last=True)
    model = cnn()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=EPOCHS * len(batches))

    step = tw.compile_step(model, F.cross_entropy, optimizer, next(iter(batches)), target=target)
    losses = []
    for _ in range(EPOCHS):
        for x, y in batches:
            losses.append(step(x, y).item())
            scheduler.step()
    step.sync()

    predict = tw.compile(model.eval(), (test_images,), target=target)
    return losses, (predict(test_images).argmax(1) == test_labels).float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", action="append", help="by default cpu and n150, which is simulated with no card")
    parser.add_argument("--plot", default="loss.png")
    given = parser.parse_args()

    figure, worst = Figure(layout="constrained"), math.inf
    axes = figure.add_subplot(xlabel="step", ylabel="loss", yscale="log")
    for target in given.target or ["cpu", "n150"]:
        losses, accuracy = train(target)
        print(f"{target}: {accuracy:.1%} of the held-out digits after {len(losses)} steps")
        axes.plot(losses, label=f"{target}: {accuracy:.1%}")
        worst = min(worst, accuracy)
    axes.legend()
    figure.savefig(given.plot)
    print(f"the loss is plotted in {given.plot}")
    return int(worst < GOAL)


if __name__ == "__main__":
    sys.exit(main())
