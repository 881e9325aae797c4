"""The runtime, through cuda-bindings, on the mock driver. test_runtime.py runs these in a process of their own."""

import copy
import gc
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from commands import report
from gpu.mock_driver import Driver, Tensors
from torch import nn, randn
from torch.export import Dim
from torch.testing import assert_close

import tilewright as tw

DRIVER = Driver()


@pytest.fixture(scope="module", autouse=True)
def installed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        DRIVER.install(tmp_path_factory.mktemp("driver"), patch)
        yield


@pytest.fixture(autouse=True)
def driver():
    DRIVER.calls.clear(), DRIVER.streams.clear(), DRIVER.faults.clear(), DRIVER.capturing.clear()
    with torch.no_grad():
        yield DRIVER
    assert not DRIVER.faults, DRIVER.faults[0]


@pytest.fixture
def gpu(monkeypatch):
    return Tensors(monkeypatch)


class Layers(nn.Module):
    """Its three products are merged, so their weights are copied."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(10, 16), nn.LayerNorm(16)
        self.products = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, ids):
        x = self.table(ids)
        return self.norm(F.scaled_dot_product_attention(*(each(x) for each in self.products)))


def ids(*shape):
    return torch.randint(10, shape or (1, 1, 6))


def test_the_hosts_tensors_go_there_and_back(driver):
    program = tw.compile(model := Layers(), (ids(),), target="cuda")
    for x in ids(), ids(), ids():
        assert_close(program(x), model(x))
        model.products[1].weight.data *= 2
    assert_close(program(x.numpy()), model(x).numpy())
    assert driver.calls.count("cuGraphLaunch") == 3 and driver.calls.count("cuGraphCreate") == 1


def test_tensors_on_the_gpu_are_not_copied_and_one_graph_replays(driver, gpu):
    model = gpu.put(nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Linear(32, 32), nn.Softmax(-1)))
    program, inputs = (
        tw.compile(model, (gpu.put(randn(70, 8)),), target="cuda"),
        [gpu.put(randn(70, 8)) for _ in range(4)],
    )
    gpu.use_stream(77)
    results = [program(x) for x in inputs[:3]]
    driver.calls.clear(), driver.streams.clear()
    results.append(program(inputs[3]))
    assert_close(results, list(map(model, inputs)))
    assert all(each.is_cuda for each in results) and driver.streams == [77] * 4
    calls = [name for name in driver.calls if not name.startswith(("cuCtx", "cuEvent", "cuStreamIsCapturing"))]
    assert calls == ["cuGraphExecKernelNodeSetParams"] * 2 + ["cuGraphLaunch"]


def test_views_that_are_not_dense_or_aligned(gpu):
    whole = gpu.put(randn(9, 9))
    program = tw.compile(lambda x: x.mul_(2).sum(0), (whole[:8, :8].clone(),), target="cuda")
    for view in lambda x: x[1:, 1:], lambda x: x.view(-1)[1:65].view(8, 8), lambda x: x.view(-1)[:64].view(8, 8):
        expected = whole.clone()
        assert_close(program(view(whole)), view(expected).mul_(2).sum(0))
        assert_close(whole, expected)


def test_every_write_to_a_weight_on_the_gpu_is_seen(gpu):
    model, x = gpu.put(Layers()), gpu.put(ids())
    program, frozen, before = (
        tw.compile(model, (x,), target="cuda"),
        tw.compile(model, (x,), target="cuda", freeze=True),
        model(x),
    )
    for weight in model.parameters():
        flat = weight.data.view(-1)
        flat[[0, -1]] = flat[[-1, 0]] + (flat[0] == flat[-1])
        assert_close(program(x), model(x))
    model.products[0].weight.data = gpu.put(randn(16, 16))
    assert_close(program(x), model(x))
    assert_close(frozen(x), before)


def test_a_bad_index_raises_and_changes_nothing(gpu):
    def update(table, index):
        return table.index_add_(0, index, table[:2] * 2).sum()

    table, program = gpu.put(randn(5, 8)), tw.compile(update, (randn(5, 8), torch.tensor([3, 4])), target="cuda")
    for _ in range(3):
        expected = table.clone()
        with pytest.raises(IndexError, match="out of range"):
            program(table, gpu.put(torch.tensor([3, 5])))
        assert_close(table, expected)
        assert_close(program(table, gpu.put(torch.tensor([3, 4]))), update(expected, torch.tensor([3, 4])))
        assert_close(table, expected)


def test_threads_and_streams_take_turns_with_the_arena(gpu):
    model = gpu.put(nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32)))
    program = tw.compile(model, (randn(70, 8),), target="cuda", dynamic_shapes=[{0: Dim("rows")}])

    def work(stream):
        gpu.use_stream(stream)
        for rows in 70, 70 + stream, 70, 70 + stream:
            with torch.no_grad():
                assert_close(program(x := gpu.put(randn(rows, 8))), model(x))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, (1, 2, 3)))


def test_the_mock_notices_streams_in_no_order(driver, gpu, monkeypatch):
    model = gpu.put(nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32)))
    (program := tw.compile(model, (x := gpu.put(randn(70, 8)),), target="cuda"))(x)
    monkeypatch.setattr("tilewright.targets.cuda.driver.Gpu.begin", lambda *_: None)
    gpu.use_stream(5)
    with pytest.raises(tw.errors.DeviceError, match="cuGraphLaunch has failed"):
        program(x)
    assert "two streams are in no order" in driver.faults.pop()


def test_a_dropped_program_frees_its_memory(driver):
    gc.collect()
    before, program = set(driver.blocks), tw.compile(Layers(), (x := ids(),), target="cuda")
    program(x), program(x)
    assert set(driver.blocks) - before
    del program
    gc.collect()
    assert set(driver.blocks) <= before


def test_the_callers_capture_is_refused_and_never_spoilt(driver, gpu):
    (program := tw.compile(nn.Linear(4, 4), (x := gpu.put(randn(4)),), target="cuda"))(x)
    driver.capturing.add(5), gpu.use_stream(5)
    with pytest.raises(tw.Error, match="cannot be captured"):
        program(x)
    del program
    gc.collect()
    assert "cuMemFree" in driver.calls


def test_a_call_waits_only_for_another_librarys_memory(driver, gpu):
    (program := tw.compile(torch.neg, (x := gpu.put(randn(4)),), target="cuda"))(x)
    for each, waits in (x, False), (gpu.put(torch.from_dlpack(randn(4).numpy())), True):
        driver.calls.clear(), program(each)
        assert ("cuStreamSynchronize" in driver.calls) == waits


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_autocast_is_refused_only_for_tensors_on_a_gpu(kind, gpu):
    program = tw.compile(torch.matmul, (x := randn(4, 4), x.clone()), target="cuda")
    torch.set_autocast_enabled(kind, True)
    try:
        assert program(x, x).dtype == (x @ x).dtype
        with pytest.raises(tw.Error, match="autocast"):
            tw.compile(torch.matmul, (gpu.put(randn(4, 4)), gpu.put(randn(4, 4))), target="cuda")
    finally:
        torch.set_autocast_enabled(kind, False)


def test_a_step_trains_a_model_on_the_gpu(gpu, monkeypatch):
    twin, x, y = copy.deepcopy(model := gpu.put(nn.Linear(8, 3))), gpu.put(randn(6, 8)), gpu.put(torch.randint(3, (6,)))
    optimizer = torch.optim.AdamW(twin.parameters(), 0.1)
    step = tw.compile_step(model, F.cross_entropy, torch.optim.AdamW(model.parameters(), 0.1), (x, y), target="cuda")
    for _ in range(3):
        with torch.enable_grad():
            optimizer.zero_grad()
            (loss := F.cross_entropy(twin(x), y)).backward()
        optimizer.step()
        assert_close(step(x, y), loss.detach())
    assert_close(model.weight, twin.weight)


def test_a_generators_cache_stays_on_the_gpu(gpu, monkeypatch):
    import transformers

    config = transformers.GPT2Config(
        n_layer=1, n_embd=64, n_head=1, vocab_size=50, n_positions=64, initializer_range=1.0
    )
    model, prompt = gpu.put(transformers.GPT2LMHeadModel(config).eval()), torch.tensor([[3, 14, 15, 9]])
    generator, asked = tw.compile_generator(model, target="cuda"), {"max_new_tokens": 4, "pad_token_id": 0}
    with pytest.raises(tw.Error, match="install torch with CUDA"):
        generator(prompt, **asked)
    monkeypatch.setattr("tilewright.targets.cuda.executable.torch_has_cuda", lambda: True)
    sizes, upload = [], (gpus := sys.modules["tilewright.targets.cuda.driver"].Gpu).upload
    monkeypatch.setattr(
        gpus, "upload", lambda self, span, data, stream: sizes.append(data.size) or upload(self, span, data, stream)
    )
    for settings in {}, {"repetition_penalty": 2.0}:
        assert_close(generator(prompt, **asked, **settings), model.generate(prompt, **asked, **settings))
    assert 0 < max(sizes) < 64 * 64 * 4


def test_an_emitted_folder_runs_and_checks_itself(tmp_path, monkeypatch, capsys):
    model, x = Layers(), ids()
    tw.compile(model, (x,), target="cuda", device="sim").emit(tmp_path)
    assert not any(
        "import tilewright" in (text := each.read_text()) or "from tilewright" in text for each in tmp_path.glob("*.py")
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("tilewright.targets.cuda.assembler.tool", None)
    monkeypatch.setattr(sys, "argv", ["check.py", "--no-race"])
    assert runpy.run_path(tmp_path / "check.py")["main"]() == 0 and "right" in capsys.readouterr().out
    emitted, other = sys.modules["model"].Model, Layers()
    assert_close(emitted()(x), [model(x)])
    assert_close(emitted(other.state_dict())(x), [other(x)])
    with pytest.raises(KeyError, match=r"has no norm\.bias.*reads no module\.norm\.bias"):
        emitted(other.state_dict(prefix="module."))
    with pytest.raises(IndexError, match="out of range"):
        emitted()(x + 10)
    with pytest.raises(ValueError, match=r"ids must be int64\[1, 1, 6\]"):
        emitted()(x[..., :3])


def test_bench_profiles_and_tune_finds_fewer_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TUNING_FILE", str(tmp_path / "tuning.json"))
    x, function = randn(64, 256), lambda x: x.exp() + 1
    (tmp_path / "f.mlir").write_text(tw.compile(function, (x,)).ir())
    line = f"bench {tmp_path / 'f.mlir'} --target cuda --profile --rounds 1"
    (before,) = report(line)["profile"]["kernels"]
    assert_close(tw.compile(function, (x,), target="cuda", tune=3)(x), function(x))
    (after,) = report(line)["profile"]["kernels"]
    assert before["ms"] == pytest.approx(64) and after["ms"] <= 32


@pytest.mark.parametrize(
    ("change", "keywords", "words"),
    [
        ({"version": 12080}, {"device": "cuda:1"}, "for CUDA 12.8.*\n.*driver 580"),
        ({}, {"device": "cuda:2"}, "there is no GPU 2: the driver sees 2"),
        ({"capability": (7, 5)}, {"device": "cuda:1"}, "the GPU is an sm_75"),
        ({}, {"arch": "sm_80"}, "the program is for sm_80, and the GPU is an sm_90"),
        (
            {"memory_bytes": 1 << 20},
            {},
            "needs 8 MiB more of the GPU's memory, but only 1 MiB is free\n.*smaller batch",
        ),
    ],
)
def test_what_to_do_about_a_gpu(change, keywords, words, driver, monkeypatch):
    for name, value in change.items():
        monkeypatch.setattr(driver, name, value)
    program = tw.compile(torch.neg, (x := randn(1 << 20),), target="cuda", **keywords)
    with pytest.raises(tw.Error, match=words):
        program(x)


def test_a_tensor_on_another_device(gpu):
    model, x = nn.Linear(4, 4), randn(4)
    with pytest.raises(tw.Error, match=r'input is on cuda:1, and the program on cuda:0\n.*device="cuda:1"'):
        tw.compile(model, (x,), target="cuda")(gpu.put(x.clone(), 1))
    with pytest.raises(tw.Error, match=r'input is on .*\n.*target="cuda"'):
        tw.compile(model, (x,))(gpu.put(x.clone()))
    with pytest.raises(tw.Error, match="the simulator takes tensors on the CPU"):
        tw.compile(model, (x,), target="cuda", device="sim")(gpu.put(x.clone()))
    for keywords, words in ({"target": "cuda"}, "is on cuda:1"), ({}, "not for a GPU"):
        with pytest.raises(tw.Error, match=f"the weight weight .*{words}"):
            tw.compile(gpu.put(model, 1), (x,), **keywords)
