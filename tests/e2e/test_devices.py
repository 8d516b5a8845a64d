"""One experiment, moved between devices."""

import csv
import socket
from pathlib import Path

import jax
import pytest

from ropeway.pipelines.check import report as device_report
from ropeway.pipelines.check.cases import CASES
from tests.support.driving import TINY, needs_mindspore, ropeway, runs, start, train

pytestmark = pytest.mark.slow


@pytest.mark.thorough
def test_weights_from_openvino_score_the_same_on_every_device(mlflow):
    needs_mindspore()
    ropeway("device=openvino")
    (trained,) = runs(mlflow)
    assert trained.data.metrics["test/accuracy"] >= 0.96
    ropeway(
        "-m pipeline=evaluate from_run=latest train.batch_size=359 "
        "device=cpu,interpreter,openvino,mindspore_cpu"
    )
    scores = {
        run.data.tags["device.actual"]: run.data.metrics["test/accuracy"]
        for run in runs(mlflow)[2:]
    }
    devices = "cpu", "interpreter", "openvino", "mindspore_cpu"
    assert scores == dict.fromkeys(devices, trained.data.metrics["test/accuracy"])

    parity = "pipeline=parity from_run=latest pipeline.operators=none pipeline.steps=1"
    assert "Parity holds for openvino fp32" in ropeway(f"{parity} device=openvino").stdout
    assert (
        "MISMATCH"
        in ropeway(f"{parity} train.precision=bf16 pipeline.tolerance=1e-4", code=1).stdout
    )
    assert runs(mlflow)[-1].data.tags["parity.first_mismatch"] == "preprocessing"


@pytest.mark.thorough
def test_the_check_runs_on_every_usable_device():
    needs_mindspore()
    output = ropeway("devices --check").stdout
    for passed in (
        "all 16 cases pass on cpu ×2",
        "all 15 cases pass on openvino",
        "pass on mindspore_cpu ×2",
        "None fails its check",
    ):
        assert passed in output
        assert passed in Path("device-report.md").read_text()


@pytest.mark.thorough
@pytest.mark.parametrize("device", ["cpu", "openvino", "mindspore_cpu"])
def test_every_model_passes_the_check(device):
    needs_mindspore()
    with start(f"devices --check device={device}") as process:
        output, errors = process.communicate()
    assert (process.returncode, output.count("same bits")) == (0, len(CASES)), output + errors


def test_the_report_hides_addresses_and_folders_but_not_a_version_like_them():
    said = f"no route to 9.1.2.3 or fd00::12:3 at 03:10:55 in file://{Path.home()}/a/x.log"
    lines = {"versions": "ascend_driver 24.1.0.3", "parity": said}
    device_report.write(Path("sent.md"), {"ascend": device_report.Section(lines)})
    report = Path("sent.md").read_text()
    assert "no route to ADDRESS or ADDRESS at 03:10:55 in file:.../x.log" in report
    assert "ascend_driver 24.1.0.3" in report


def test_the_check_writes_one_report_that_holds_no_secret():
    secret = "s3cr3t-of-some-length"
    env = {"MY_TOKEN": secret, "CUDA_VISIBLE_DEVICES": "0", "SOME_OTHER": "private"}
    python = f"{Path.cwd()}/{secret}/10.1.2.3/{socket.gethostname()}"
    choice = f"device=cpu device=mindspore_cpu device.python={python}"
    errors = ropeway(
        f"devices --check --models mlp --report sent.md {choice}", code=1, env=env
    ).stderr
    assert "The check fails on mindspore_cpu. sent.md has the details." in errors
    report = Path("sent.md").read_text()
    for part in (
        f"| jax | {jax.__version__} |",
        "| CUDA_VISIBLE_DEVICES | 0 |",
        "| all-reduce | 2 replicas |",
        "| gradient | norm.scale |",
        "| same bits |",
        "| Model | Batch | Examples/s | Of peak |",
        "device.python=.../HOST is not a program",
    ):
        assert part in report
    assert [x for x in (secret, "private", "10.1.2.3", str(Path.cwd())) if x in report] == []
    assert [file.name for file in Path().iterdir()] == ["sent.md"]


@pytest.mark.thorough
def test_a_benchmark_covers_batch_sizes_and_threads_beside_the_reference():
    grid = "pipeline.batch_sizes=[4,16] pipeline.threads=[1,2] pipeline.steps=5"
    run = train(f"{TINY} model=mlp pipeline=benchmark device=openvino {grid}")
    for threads in 1, 2:
        by_name = {
            k.split("/", 2)[2]: v for k, v in run.history.items() if f"threads_{threads}/" in k
        }
        assert by_name["labels_agree"] == {4: 1, 16: 1}
        assert 0 < by_name["logits_error"][4] < 1e-5
        assert by_name["ratio"][4] == pytest.approx(
            by_name["examples_per_second"][4] / by_name["reference/examples_per_second"][4]
        )
        assert 0 < by_name["latency_median_ms"][16] <= by_name["latency_p95_ms"][16]
        assert by_name["peak_memory_mib"][16] > 50
    with Path(run.journal.artifacts, "reports/benchmark.csv").open() as file:
        assert len(list(csv.DictReader(file))) == 8


def test_a_training_benchmark_logs_a_trace(mlflow):
    ropeway(f"{TINY} model=mlp pipeline=benchmark pipeline.mode=training pipeline.trace=true")
    folder = Path(mlflow.download_artifacts(runs(mlflow)[0].info.run_id, "trace", "."))
    assert list(folder.rglob("*.xplane.pb"))
