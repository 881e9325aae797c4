"""Writes the sample of the current format. The sample of a released version is never written again."""

from pathlib import Path

import numpy as np
import scipy.sparse as sp

import tilewright as tw
from tilewright.runtime.saved import FORMAT_VERSION

MODEL = """
weight = sp.csr_array(np.array([[1, 0], [0, 2], [3, 0]], np.float32))

def model(a):
    return a @ weight
"""

if __name__ == "__main__":
    names = {"np": np, "sp": sp}
    exec(compile(MODEL, "model.py", "exec"), names)  # so that the locations hold no path of this machine
    program = tw.compile(names["model"], sp.eye_array(2, 3, dtype=np.float32, format="csr"))
    program.save(Path(__file__).with_name(f"v{FORMAT_VERSION}.tw"))
