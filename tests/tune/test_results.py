"""The file of tuning results."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.targets import tuning_file as results

FORMATS = Path(__file__).parent / "formats"
TUNED = '"rows", value = 3'


@pytest.fixture
def first_version(tuning_file):
    tuning_file.parent.mkdir()
    return Path(shutil.copy(FORMATS / "v1.json", tuning_file))


def schedules(**options):
    return tw.compile(FORMATS / "product.mlir", **{"cpu": "neon", "threads": 1} | options).ir("schedule")


def test_version_1_opens_whole(first_version):
    assert TUNED in schedules()
    (cpu, kernels), *_ = json.loads(first_version.read_text())["cpus"].items()
    results.store("another", {"kernel": {"schedule": "text"}})
    assert results.stored(cpu) == kernels


@pytest.mark.parametrize("options", [{"cpu": "sve"}, {"tune": False}])
def test_results_are_for_one_cpu_and_can_be_ignored(first_version, options):
    assert TUNED not in schedules(**options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_reformatted_file_is_not_damaged(first_version, encoding):
    text = json.dumps(json.loads(first_version.read_text()), indent="\t", sort_keys=True)
    first_version.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert TUNED in schedules()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: data.replace(b"value = 3", b"value = 4"), "checksum"),
        (lambda data: data.replace(b'"version": 1', b'"version": 2'), "version 2, which needs a newer"),
        (lambda data: b'{"name": "another program"}', "not a file of tuning results"),
        (lambda data: bytes(range(256)), "not a file of tuning results"),
        (lambda data: b"[" * 100_000, "not a file of tuning results"),
    ],
)
def test_a_damaged_or_foreign_file_is_set_aside(first_version, change, reason):
    for number in (1, 2):
        first_version.write_bytes(data := change((FORMATS / "v1.json").read_bytes()))
        with pytest.warns(UserWarning, match=reason):
            assert TUNED not in schedules()
        assert first_version.read_bytes() == data
        with pytest.warns(UserWarning, match=f"kept as tuning.json.set-aside-{number}"):
            results.store("cpu", {"kernel": {"schedule": "text"}})
        assert Path(f"{first_version}.set-aside-{number}").read_bytes() == data
        assert results.winners("cpu") == {"kernel": "text"}


def test_searches_that_write_at_once_lose_nothing():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: results.store("cpu", {str(n): {"schedule": "text"}}), range(20)))
    assert len(results.winners("cpu")) == 20


def test_a_folder_in_its_place_is_left_alone(tuning_file):
    tuning_file.mkdir(parents=True)
    with pytest.raises(tw.Error, match="not a file"):
        results.store("cpu", {})
