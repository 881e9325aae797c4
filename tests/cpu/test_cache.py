"""The code cache: when it serves, how large it grows, and what it survives."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from processes import output_of, run_python, start_python

import tilewright as tw
from tilewright.loops import apply_schedule
from tilewright.runtime import cache
from tilewright.targets.cpu import pipeline
from tilewright.targets.cpu.machine import host


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "code"))
    monkeypatch.delenv("TILEWRIGHT_CACHE_MB", raising=False)
    return tmp_path / "code"


@pytest.fixture
def compiled(monkeypatch):
    """Grows by one each time that the compiler runs."""
    runs, compile_module = [], pipeline.Recipe.compile
    monkeypatch.setattr(
        pipeline.Recipe, "compile", lambda *args, **kw: runs.append(None) or compile_module(*args, **kw)
    )
    return runs


def negation(size):
    return """func.func @main(%x: T) -> T {
      %0 = "ttir.neg"(%x) : (T) -> T
      return %0 : T
    }""".replace("T", f"tensor<{size}xf32>")


def use(size):
    assert tw.compile(negation(size))(np.ones(size, np.float32)).tolist() == [-1] * size


def test_a_program_is_compiled_once(compiled):
    for size in (3, 4, 3, 4):
        use(size)
    assert len(compiled) == 2


def test_models_share_code_but_not_weights(compiled):
    x = torch.randn(2, 3)
    for model in (torch.nn.Linear(3, 40), torch.nn.Linear(3, 40)):
        torch.testing.assert_close(tw.compile(model, (x,))(x), model(x))
    assert len(compiled) == 1


def test_a_kernel_is_built_once_for_all_the_programs_that_have_it(monkeypatch):
    built, build = [], apply_schedule._loops
    monkeypatch.setattr(apply_schedule, "_loops", lambda *args: built.append(None) or build(*args))
    x, ids, rows = torch.randn(9, 33), torch.tensor([3, 1]), ({0: torch.export.Dim.DYNAMIC}, None)
    functions = lambda x, i: (x.softmax(1), x[i]), lambda x, i: (x[i + 1], x.cumsum(0).sum(0), x.softmax(1))
    for dims in None, rows:
        counts = []
        for function in functions:
            program, before = tw.compile(function, (x, ids), dynamic_shapes=dims), len(built)
            torch.testing.assert_close(program(x, ids), function(x, ids))
            with pytest.raises(tw.Error, match="out of range"):
                program(x, ids + 9)
            image = (program._callers.general.program if dims else program)._artifact.image
            counts.append((before, len([each for each in image.fingerprints if each])))
        assert counts[1][0] - counts[0][0] == counts[1][1] - 1


def test_another_process_is_served(compiled):
    run_python("import sys, tilewright as tw; tw.compile(sys.argv[1])", negation(3))
    use(3)
    assert not compiled


def test_constants_that_differ_in_their_last_bit_differ_in_code():
    x = torch.ones(1, dtype=torch.float64)
    for factor in (0.1, np.nextafter(0.1, 1).item(), 0.0, -0.0):
        assert repr(tw.compile(lambda x, factor=factor: x * factor, (x,))(x).item()) == repr(factor)


def test_the_key_holds_the_cpu_and_the_compiler(directory, monkeypatch):
    machines = host(), replace(host(), l1_bytes=1 << 14), replace(host(), l2_bytes=1 << 17)
    for machine in (*machines, *machines):
        monkeypatch.setattr("tilewright.targets.cpu.artifact.machine_for", lambda _, machine=machine: machine)
        tw.compile(torch.neg, (torch.ones(3),))
    monkeypatch.setattr(cache, "_compiler_version", lambda: b"another")
    tw.compile(torch.neg, (torch.ones(3),))
    assert len(list(directory.glob("*.twcode"))) == 4


def test_the_least_recently_used_entry_goes(directory, compiled, monkeypatch):
    for size in (5, 6):
        use(size)
    limit = 1.25 * sum(entry.stat().st_size for entry in directory.glob("*.*"))
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", str(limit / 2**20))
    for entry in directory.glob("*.*"):
        os.utime(entry, (1, 1))
    for size in (5, 7, 5, 7):
        use(size)
    assert len(compiled) == 3
    assert sum(entry.stat().st_size for entry in directory.glob("*.*")) <= limit
    use(6)
    assert len(compiled) == 4


def test_a_limit_of_zero_turns_the_cache_off(directory, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "0")
    use(3)
    assert not directory.exists()


def test_a_limit_that_is_no_number(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "lots")
    with pytest.raises(tw.Error, match="TILEWRIGHT_CACHE_MB"):
        use(3)


def test_other_files_are_not_evicted(directory, monkeypatch):
    directory.mkdir()
    (notes := directory / "notes.txt").write_bytes(bytes(2 << 20))
    os.utime(notes, (1, 1))
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", "1")
    use(3)
    assert len(list(directory.glob("*.*"))) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:32],
        lambda data: data[:-1],
        lambda data: bytes(len(data)),
        lambda data: data[:-500] + bytes([data[-500] ^ 1]) + data[-499:],
    ],
    ids=["empty", "only a checksum", "cut", "zeros", "one bit"],
)
def test_a_damaged_entry_is_replaced(directory, compiled, damage):
    use(3)
    (entry,) = directory.glob("*.*")
    entry.write_bytes(damage(entry.read_bytes()))
    use(3)
    use(3)
    assert len(compiled) == 2


def test_an_entry_under_anothers_name_is_not_trusted(directory, compiled):
    use(3)
    use(4)
    first, second = directory.glob("*.*")
    first.write_bytes(second.read_bytes())
    use(3)
    use(4)
    assert len(compiled) == 3


def test_compiling_goes_on_where_the_cache_cannot_be_written(directory, compiled):
    directory.touch()
    use(3)
    use(3)
    assert len(compiled) == 2


def test_writers_and_evictors_that_race(directory, monkeypatch):
    script = """
        import sys, tilewright as tw
        from tilewright.runtime import cache
        image = tw.compile(sys.argv[1])._artifact.image
        expected, served = image.to_bytes(), 0
        for turn in range(300):
            cache.PROGRAMS.store({(key := str(turn % 20)): expected})
            if (found := cache.PROGRAMS.fetch(key)) is not None:
                assert found == expected
                served += 1
        print(served)
    """
    use(3)
    limit = 8 * next(directory.glob("*.*")).stat().st_size
    monkeypatch.setenv("TILEWRIGHT_CACHE_MB", str(limit / 2**20))
    writers = [start_python(script, negation(3)) for _ in range(3)]
    assert min(int(output_of(writer)) for writer in writers) > 0
    use(4)
    assert sum(entry.stat().st_size for entry in directory.glob("*.*")) <= limit


def test_a_writer_killed_half_way(directory, compiled):
    script = """
        import os, pathlib, signal, sys, tilewright as tw
        write = pathlib.Path.write_bytes
        def die(path, data):
            write(path, data[: len(data) // 2])
            os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        pathlib.Path.write_bytes = die
        tw.compile(sys.argv[1])
    """
    with pytest.raises(AssertionError, match="ended with"):
        run_python(script, negation(3))
    (remains,) = (path for path in directory.rglob("*.*") if path.is_file())
    use(3)
    assert len(compiled) == 1
    assert not remains.exists()
