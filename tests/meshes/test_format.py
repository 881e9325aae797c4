"""A saved program with collectives opens in every later release."""

from pathlib import Path

import numpy as np

import tilewright as tw


def test_version_3_still_loads():
    program = tw.load(Path(__file__).with_name("formats") / "mesh-v3.tw")
    assert program(np.array([1, 2, 30, 40], np.float32)).tolist() == [62, 84, 62, 84]
