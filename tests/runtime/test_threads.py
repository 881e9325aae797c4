"""Threads within a call, calls from several threads, forks, and the share of the machine that is ours."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import run_python
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.runtime import limits


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(96, 3, 260, batch_first=True).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "layer.tw"
    program = tw.compile(model, (randn(2, 130, 96),))
    assert program._artifact.image.tasks["main"] > 1
    program.save(path)
    return path


@pytest.mark.parametrize("threads", [2, 3, 17])
def test_the_result_does_not_depend_on_the_threads(model, saved, threads, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.limits.usable_cores", lambda: threads)
    x = randn(2, 130, 96)
    alone = tw.load(saved, threads=1)(x)
    assert_close(alone, model(x))
    assert torch.equal(tw.load(saved, threads=threads)(x), alone)


def test_no_more_threads_run_than_there_are_cores(saved):
    assert tw.load(saved, threads=1024)._executable.threads == tw.load(saved)._executable.threads


@pytest.mark.parametrize("threads", [1, 3])
def test_calls_from_several_threads(saved, threads, monkeypatch):
    monkeypatch.setattr("tilewright.runtime.limits.usable_cores", lambda: threads)
    program, inputs = tw.load(saved, threads=threads), list(randn(40, 2, 130, 96))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(program, inputs)), list(map(program, inputs)), rtol=0, atol=0)


def test_calls_while_the_weights_are_prepared_again():
    model, x = nn.Linear(200, 200), randn(65, 200)
    program = tw.compile(model, (x,))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: program.refresh() or program(x), range(100)))
    assert_close(results, [model(x)] * 100)


def test_calls_that_write_state_take_turns():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(100_000))

        def forward(self):
            return self.count.add_(1).mean()

    program = tw.compile(Counter())
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: round(program().item()), range(100))) == list(range(1, 101))


def test_compiles_from_several_threads():
    def check(size):
        model, x = nn.Sequential(nn.Linear(size, 9), nn.Softmax(1)), torch.ones(3, size)
        return tw.compile(model, (x,))(x), model(x)

    with ThreadPoolExecutor(4) as pool:
        assert_close(*zip(*pool.map(check, range(1, 9)), strict=True))


def test_a_failed_check_in_any_task_stops_the_call():
    model, ids = nn.Embedding(10, 256), torch.zeros(4096, dtype=torch.int64)
    program = tw.compile(model, (ids,), threads=3)
    for position in (0, 2000, 4095):
        with pytest.raises(tw.Error, match="out of range"):
            program(ids.index_fill(0, torch.tensor(position), 10))
        assert torch.equal(program(ids), model(ids))


FORKS = """
    import os, signal, sys, threading
    if sys.argv[2] == "torch":
        import torch
        torch.set_num_threads(2)
        torch.ones(1 << 20).exp()
    import numpy as np, tilewright as tw

    program, x = tw.load(sys.argv[1], threads=2), np.random.default_rng(0).random((2, 130, 96), np.float32)
    expected, done = program(x), threading.Event()

    def keep_calling():
        while not done.is_set():
            assert np.array_equal(program(x), expected)

    def fork(generations):
        if child := os.fork():
            return os.waitpid(child, 0)[1]
        signal.alarm(120)
        right = all(np.array_equal(each(x), expected) for each in (program, tw.load(sys.argv[1], threads=2)))
        os._exit(not right or bool(generations and fork(generations - 1)))

    statuses = [fork(1)]
    (caller := threading.Thread(target=keep_calling)).start()
    statuses += [fork(0) for _ in range(4)]
    done.set()
    caller.join()
    print(statuses, np.array_equal(program(x), expected), "torch" in sys.modules)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("loaded", ["torch", "numpy"])
def test_a_fork_after_a_threaded_call_and_during_one(saved, loaded):
    assert run_python(FORKS, saved, loaded) == f"[0, 0, 0, 0, 0] True {loaded == 'torch'}"


def test_our_own_threads_serve_several_callers(saved):
    script = """
        import sys, numpy as np, tilewright as tw
        from concurrent.futures import ThreadPoolExecutor
        inputs = np.random.default_rng(0).random((40, 2, 130, 96), np.float32)
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(tw.load(sys.argv[1], threads=3), inputs))
        print(np.array_equal(results, list(map(tw.load(sys.argv[1], threads=1), inputs))), "torch" in sys.modules)
    """
    assert run_python(script, saved) == "True False"


@pytest.fixture
def control_groups(tmp_path, monkeypatch):
    """Puts the process in a made-up container on a machine of 8 cores."""

    def enter(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(limits, "_ROOT", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    return enter


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/pod/app", {"pod/app/cpu.max": "400000 100000", "pod/cpu.max": "200000 100000"}, 2),
        ("0::/pod/app", {"pod/other/cpu.max": "100000 100000"}, 8),
        ("3:cpu,cpuacct:/app", {"cpu/app/cpu.cfs_quota_us": 100000, "cpu/app/cpu.cfs_period_us": 50000}, 2),
        ("3:cpu,cpuacct:/unseen", {"cpu/cpu.cfs_quota_us": 300000, "cpu/cpu.cfs_period_us": 100000}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_the_default_threads_follow_a_containers_quota(control_groups, saved, membership, files, cores):
    control_groups(membership, files)
    assert tw.load(saved)._executable.threads == cores


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {"memory.max": "max"}, None),
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": 4096}, 4096),
        ("5:memory:/app", {"memory/app/memory.limit_in_bytes": 8192}, 8192),
    ],
)
def test_a_containers_memory_limit(control_groups, membership, files, limit):
    control_groups(membership, files)
    assert limits.memory_limit() == limit


def test_a_child_can_compile_though_its_parent_was_within_llvm():
    script = """
import os, signal, threading, time, numpy as np, tilewright as tw
from llvmlite.binding import ffi
text = '''func.func @main(%x: tensor<Nxf32>) -> tensor<Nxf32> {
  %y = "ttir.neg"(%x) : (tensor<Nxf32>) -> tensor<Nxf32>
  return %y : tensor<Nxf32>
}'''
tw.compile(text.replace("N", "2"))
def within():
    with ffi.lib._lock:
        entered.set()
        time.sleep(1)
entered = threading.Event()
threading.Thread(target=within).start()
entered.wait()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(int(tw.compile(text.replace("N", "3"))(np.ones(3, "f4")).sum() != -3))
raise SystemExit(os.wait()[1] != 0)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
