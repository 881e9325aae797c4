"""Hazards beyond the broken examples, each beside a twin that has none; the formats; and the estimate and its trace."""

import json
import subprocess

import numpy as np
import pytest
import torch
from commands import report, tilewright
from matmul import matmul
from tenstorrent.real_ttnn import needs_ttnn
from tiles.library import EXAMPLES
from tiles.snippets import FINISH, fault, printed, thread

from tilewright.kernels.formats import decode_tiles, encode_tiles
from tilewright.targets.tenstorrent.mock.environment import interpreter, mock_environment

TWO_CORES = "grid(2)\nflag = semaphore()"
HAND_OVER = """
address = get_write_ptr(a)
if get_absolute_logical_x() == 0:
    fill_page(a, address, 1)
    noc_async_write(address, get_noc_addr(1, 0, address), 64)
    {}
    noc_semaphore_inc(get_noc_addr(1, 0, flag), 1)
    noc_async_write_barrier()
    noc_async_atomic_barrier()
else:
    noc_semaphore_wait(flag, 1)
    print(l1_load(address))  # !
"""
RESET = """
if get_absolute_logical_x() == 0:
    noc_semaphore_inc(get_noc_addr(1, 0, flag), 1)
    noc_async_atomic_barrier()
else:
    {}
    noc_semaphore_set(flag, 5)
"""
MULTICAST = """
if get_absolute_logical_x() == 0:
    fill_page(a, get_write_ptr(a), 1)
    noc_async_write_multicast(get_write_ptr(a), get_noc_multicast_addr(0, 0, 1, 0, get_write_ptr(a)), 64, {})  # !
    noc_async_write_barrier()
"""
GATHER = """
x_at = get_absolute_logical_x()
if x_at:
    fill_page(a, get_write_ptr(a), 1)
    noc_async_write(get_write_ptr(a), get_noc_addr(0, 0, get_write_ptr(a) + 64 * x_at), 64)
    noc_async_write_barrier()
    noc_semaphore_inc(get_noc_addr(0, 0, flag), 1)
    noc_async_atomic_barrier()
else:
    for _ in range(300):
        fill_page(b, get_write_ptr(b), 0)
    noc_semaphore_wait_min(flag, {})
    print(l1_load(get_write_ptr(a) + 64), l1_load(get_write_ptr(a) + 128))
"""
AFTER_A_MULTICAST = """
if get_absolute_logical_x() == 0:
    fill_page(a, get_write_ptr(a), 1)
    noc_async_write(get_write_ptr(a), get_noc_addr(1, 0, get_write_ptr(b)), 64)
    noc_async_write_multicast(get_write_ptr(a), get_noc_multicast_addr(1, 0, 1, 0, get_write_ptr(a)), 64, 1)
    noc_async_write_barrier()
    noc_async_write(get_write_ptr(a), get_noc_addr(1, 0, get_write_ptr(b)), 64)  # !
    {}
"""
WRAP = """
for _ in range(2):
    cb_reserve_back(c, 2)
    cb_push_back(c, 2)  # !
    cb_wait_front(c, 2)
    cb_pop_front(c, 2)
"""
SHARED = "fill_page(o, get_write_ptr(o) + {}, 1)"
READ = "noc_async_read(get_page_noc_addr(x, 0, {}), get_write_ptr(a), 64)  # !\nnoc_async_read_barrier()"
MAIL = "with MATH:\n    mailbox_write('pack', 1)\nwith PACK:\n    for _ in range({}):\n        mailbox_read('math')"
ON_PACK = """
with MATH:
    t6_semaphore_init("FPU_SFPU", 0, 1)
    mailbox_write("pack", 0)
tile_regs_acquire()
fill_tile(0, 1)
with MATH:
    t6_semaphore_post("FPU_SFPU")
tile_regs_commit()
with PACK:
    mailbox_read("math")
    {}
    tanh_tile_pack(0)
tile_regs_wait()
tile_regs_release()
"""
#: The hazard, the declarations, the thread, and what is put in its text to break it and to mend it.
TWINS = {
    "flushed is not landed": (
        "race",
        TWO_CORES,
        "reader",
        HAND_OVER,
        "noc_async_writes_flushed()",
        "noc_async_write_barrier()",
    ),
    "a late wait for too few": ("race", "grid(3)\nflag = semaphore()", "reader", GATHER, 1, 2),
    "a last write": (
        "unfinished transfer",
        TWO_CORES,
        "reader",
        AFTER_A_MULTICAST,
        "pass",
        "noc_async_write_barrier()",
    ),
    "a lost addition": ("race", TWO_CORES, "reader", RESET, "pass", "noc_semaphore_wait(flag, 1)"),
    "two threads in one page": ("race", "", "reader", SHARED, 16, 2048),
    "the pack thread's SFPU": ("race", "", "compute", ON_PACK, "pass", "t6_semaphore_wait_on_zero('FPU_SFPU')"),
    "a multicast's count": ("bad transfer", TWO_CORES, "reader", MULTICAST, 2, 1),
    "alignment": ("bad transfer", "", "reader", READ, 16, 32),
    "the end of a page": ("bad transfer", "", "reader", READ, 2016, 1984),
    "a push that wraps": ("overrun", "c = circular_buffer('bf16', {})", "reader", WRAP, 3, 4),
    "past a buffer": ("overrun", "", "reader", "fill_page(a, get_write_ptr(a) + {}, 1)  # !", 2064, 2048),
    "no mail": ("deadlock", "", "compute", MAIL, 2, 1),
    "unread mail": ("pages left", "", "compute", MAIL, 0, 1),
    "overflow": ("arithmetic", "", "reader", "print((get_absolute_logical_x() + {}) * 2**30)  # !", 2, 1),
    "a long loop": ("step limit", "", "reader", "for i in range({}):  # !\n    assert i >= 0", 2**31 - 1, 9),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_hazard_shows_under_every_schedule_and_its_twin_under_none(name):
    hazard, declarations, kind, body, broken, mended = TWINS[name]
    for seed in range(8):
        assert fault(declarations.format(broken), thread(kind, body.format(broken)), FINISH, seed=seed).hazard == hazard
        printed(declarations.format(mended), thread(kind, body.format(mended)), FINISH, seed=seed)


def test_a_deadlock_says_who_waits_for_what():
    reader = "cb_wait_front(a, 1)\ncb_push_back(b, 1)"
    text = str(fault("grid(3)", thread("reader", reader), thread("writer", "cb_wait_front(b, 2)\ncb_push_back(a, 1)")))
    assert "the reader thread of core (0, 0) waits for 1 page in a, which holds 0 of 2 (2 other cores too)" in text
    assert "note: the writer thread of core (0, 0) waits for 2 pages in b" in text


@pytest.mark.parametrize("changed", ['results = tk.circular_buffer("bf16"', 'tk.empty(x.shape, "f32"'])
def test_a_tensor_and_its_buffer_must_have_one_format(tmp_path, changed):
    text = (EXAMPLES / "repaired/stale_format.py").read_text()
    other = changed.replace("bf16", "bfp8").replace("f32", "bf16")
    (tmp_path / "k.py").write_text(text.replace(changed, other))
    assert "the NoC converts nothing" in tilewright(f"kernel {tmp_path}/k.py").err


def test_a_seed_fixes_the_schedule():
    parts = "grid(4)", thread("reader", "for i in range(3):\n    print(get_absolute_logical_x())"), FINISH
    assert printed(*parts, seed=5) == printed(*parts, seed=5)
    assert len({tuple(printed(*parts, seed=seed)) for seed in range(10)}) > 5


def test_nan_in_the_data_is_not_taken_for_padding():
    a = torch.ones(5, 7)
    a[2, 3] = torch.nan
    torch.testing.assert_close(matmul(a, a.T), a @ a.T, equal_nan=True)


_TO_CARD = """
import sys, numpy, torch, ttnn
x = torch.from_numpy(numpy.load(sys.argv[1]))
held = (ttnn.from_torch(x, dtype=each, layout=ttnn.TILE_LAYOUT) for each in (ttnn.bfloat8_b, ttnn.bfloat4_b))
numpy.save(sys.argv[1], numpy.stack([ttnn.to_torch(each).float().numpy() for each in held]))
"""


@needs_ttnn
def test_block_floats_round_as_ttnns_do(tmp_path):
    tiles = (torch.randn(4, 32, 32) * 10 ** (3 * torch.randn(4, 32, 1))).numpy()
    np.save(path := tmp_path / "tiles.npy", tiles)
    with mock_environment("wormhole_b0") as environment:
        subprocess.run([interpreter(), "-c", _TO_CARD, path], env=environment, cwd=tmp_path, check=True)
    for format, theirs in zip(("bfp8", "bfp4"), np.load(path), strict=True):
        np.testing.assert_array_equal(decode_tiles(encode_tiles(tiles, format), format), theirs)


@pytest.mark.parametrize(("format", "dtype"), [("lf8", torch.float8_e5m2), ("e4m3", torch.float8_e4m3fn)])
def test_8_bit_floats_round_as_torchs_do(format, dtype):
    tile = 10 * torch.randn(1, 32, 32)
    np.testing.assert_array_equal(decode_tiles(encode_tiles(tile.numpy(), format), format), tile.to(dtype).float())


def test_the_estimate_follows_the_work_and_the_trace_shows_it(tmp_path):
    def cycles(depth, **options):
        a = torch.zeros(64, depth, dtype=torch.bfloat16)
        return matmul.compile(a, a.T).simulate(a, a.T, **options).cycles

    assert cycles(512, seed=1) == (whole := cycles(512, trace=tmp_path / "trace.json"))
    assert 1.8 < whole / cycles(256) < 2
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    slices = [each for each in events if each["ph"] == "X"]
    assert sum(tracks[each["tid"]] == "math" and each["name"] == "matmul_tiles" for each in slices) == 2 * 2 * 16
    assert 0.9 * whole < max(each["ts"] + each["dur"] for each in slices) * 1000 <= whole


def test_the_command_emits_traces_and_reports_as_json(tmp_path):
    outcome = tilewright(
        f"kernel {EXAMPLES}/binary.py --case 2 --schedules 1 --emit {tmp_path} --trace {tmp_path}/t.json"
    )
    assert outcome.status == 0 and "op='mul'): no hazard in 1 schedule," in outcome.out
    assert sorted(each.name for each in tmp_path.iterdir()) == [
        "compute.cpp",
        "kernel.py",
        "reader.cpp",
        "t.json",
        "writer.cpp",
    ]
    assert report(f"kernel {EXAMPLES}/broken/race.py --trace {tmp_path}/cut.json", 1)["failure"]["hazard"] == "race"
    assert "noc_async_read_page" in (tmp_path / "cut.json").read_text()


_WRONG = (EXAMPLES / "repaired/race.py").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (_WRONG.replace("lambda x: x", "lambda x: x + 1"), "4,096 of 4,096 elements differ from the reference"),
        (_WRONG.replace("lambda x: x", "lambda x: x[0]"), "and the reference gives [[64]]"),
        (_WRONG.replace("lambda x: x", "lambda x: y"), "NameError"),
        ("x = 1\nx = (", "k.py:2:1: error: SyntaxError"),
        ("x = 1", "needs a function cases()"),
        ("import sys\nsys.exit(0)", "SystemExit"),
        (
            _WRONG.replace("x: x", "x: x.mul_(2)")
            .replace(".bfloat16()", "")
            .replace("(x.shape)", '(x.shape, "f32")')
            .replace("bf16", "f32"),
            "differ from",
        ),
    ],
    ids=["values", "shape", "reference", "syntax", "no cases", "exit", "in place"],
)
def test_the_command_fails_with_the_cause(tmp_path, text, words):
    (tmp_path / "k.py").write_text(text)
    outcome = tilewright(f"kernel {tmp_path}/k.py")
    assert outcome.status == 1 and words in outcome.err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_a_file_reads_however_it_was_saved(tmp_path, encoding):
    text = "# coding: latin-1\n" * (encoding == "latin-1") + _WRONG.replace(
        "def read():", "def read():\n        print('é')"
    )
    (path := tmp_path / "my kernel é.py").write_bytes(text.replace("    ", "\t").replace("\n", "\r\n").encode(encoding))
    outcome = tilewright(["kernel", str(path), "--schedules", "1"])
    assert outcome.status == 0 and "reader: é" in outcome.err
