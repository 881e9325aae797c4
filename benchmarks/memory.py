"""The peak memory of a process that loads a saved program and calls it. Linux only."""

import json
import os
import subprocess
import sys
import tempfile

from printing import header, row
from six import MODELS

PEAK = "print(next(int(line.split()[1]) for line in open('/proc/self/status') if line.startswith('VmHWM')) * 1024)"
BARE = f"import numpy, tilewright; tilewright.load; {PEAK}"
LOAD = f"""import sys, numpy, tilewright
program = tilewright.load(sys.argv[1])
program(**{{each.name: numpy.ones(each.shape, each.dtype) for each in program.inputs}})
{PEAK}"""


def python(*arguments, **environment):
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | environment)


def main():
    bare = int(python("-c", BARE))
    print(f"The interpreter, with the package imported: {bare / 2**20:.0f} MiB\n")
    header("Model", "Weights, MiB", "Arena, MiB", "Peak, MiB", "Ratio", "Ratio with no code cache")
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory() as directory:
            path = f"{directory}/model.tw"
            facts = json.loads(python("-m", "tilewright", "compile", f"hf:{model}", "-o", path, "--json"))
            weights, arena = facts["weight_bytes"], facts["arena_bytes"]
            cold, warm = (int(python("-c", LOAD, path, TILEWRIGHT_CACHE_DIR=directory)) for _ in range(2))
        sizes = (f"{count / 2**20:.0f}" for count in (weights, arena, warm))
        ratios = (f"{(peak - arena - bare) / weights:.2f}" for peak in (warm, cold))
        row(name, *sizes, *ratios)


if __name__ == "__main__":
    main()
