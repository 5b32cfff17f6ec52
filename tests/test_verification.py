"""The memory verification of `vramsweep calibrate`, and what later predictions report of it."""

import dataclasses
import json
import platform
import subprocess
import sys
from importlib import metadata

import pytest
from folders import folder_of, trial
from support import invoke, rows, trial_of, vramsweep, write

from orchestrator import InputError, code_version, load
from orchestrator.analysis.job_comparison import compare_jobs
from orchestrator.analysis.verification_notes import PredictedStack, get_verification_notes
from orchestrator.commands.verification_jobs import create_jobs
from orchestrator.executors.verifications import get_path, read_verification, write_verification
from orchestrator.protocol.columns import Columns
from orchestrator.protocol.status import Status
from orchestrator.protocol.verification import Verification, get_torch_release

INSTALLED_RELEASE = get_torch_release(metadata.version("torch"))
TASK_SOURCE = """
    import torch

    def task(trial, batch_size: int = 1):
        x = torch.ones(batch_size, 1024, device=trial.device)
        trial.measure(lambda: x + x)
"""
# The real command, with a fake GPU in the driver. The jobs are small, and are measured on the CPU.
CALIBRATE_WITHOUT_GPU = """
    import dataclasses, functools, sys
    from orchestrator.cli import main
    from orchestrator.commands import calibrate
    from orchestrator.machine import hardware

    real_machine = hardware.look("")
    gpu = hardware.Gpu("NVIDIA Example 8GB", "GPU-0", 8000 * 2**20, (8, 9))
    fake_machine = dataclasses.replace(
        real_machine, gpus=(gpu,), versions=real_machine.versions | {"cuda": "13.0"}, driver_cuda=13
    )
    hardware.look = lambda visible=None: real_machine if visible == "" else fake_machine
    attention = {"task": "orchestrator.tasks.verification:run_attention", "dtype": "float16", "seq_len": 16}
    calibrate.create_jobs = lambda *_: {name: attention | {"backend": name} for name in ("math", "cudnn")}
    calibrate.verify_memory = functools.partial(calibrate.verify_memory, device="cpu")
    main(["calibrate", *sys.argv[1:]])
"""


@pytest.fixture(autouse=True)
def config_directory(here, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(here / "config"))
    get_path("l4", "2.11").parent.mkdir(parents=True)


def make_row(allocated=10_000, reserved=20_000, **columns):
    return Columns(**{"status": Status.OK} | columns, peak_allocated_bytes=allocated, peak_reserved_bytes=reserved)


def make_verification(prediction, measurement=None, **fields):
    """The job `products` is exact, and the job `lora` has these rows."""
    measured = {"products": make_row(), "lora": measurement or make_row()}
    predicted = {"products": make_row()} | ({"lora": prediction} if prediction else {})
    compared, skipped, failed = compare_jobs(measured, measured, predicted)
    defaults = {"card": "l4", "torch_release": INSTALLED_RELEASE, "node": platform.node()}
    defaults["code_digest"] = code_version.digest(predicted=True)
    return Verification(**defaults | fields, compared=compared, skipped=skipped, failed=failed)


def join_lines(text):
    return " ".join(text.split())


@pytest.mark.parametrize(
    ("prediction", "expected"),
    [
        (make_row(), "verified on node-1, within 0.1% (2 jobs with torch 2.16)"),
        (make_row(allocated=9_879), "verified on node-1, within 1.3% "),
        (make_row(allocated=10_010, reserved=21_000), "verified on node-1, within 5.0% "),
        (make_row(reserved=21_010), "unverified: in `vramsweep calibrate` with torch 2.16, lora is off by +5.05% in "),
        (make_row(allocated=8_000, reserved=21_500), "lora is off by -20.00% in peak allocated"),
    ],
)
def test_summary_has_the_worst_error_of_both_peaks(prediction, expected):
    assert expected in make_verification(prediction, node="node-1", torch_release="2.16").summarize()


@pytest.mark.parametrize(
    ("prediction", "measurement", "expected"),
    [
        (Columns(status=Status.ERROR, error="no rule"), make_row(), "the prediction has status error: no rule"),
        (Columns(status=Status.SKIPPED, error="no kernel"), make_row(), "the prediction has status skipped"),
        (None, make_row(), "no prediction ran"),
        (make_row(), make_row(status=Status.OOM), "the measurement has status oom"),
        (make_row(), make_row(caught_ooms=1), "the measurement caught an out-of-memory error"),
        (make_row(), make_row(reserved=None), "the measurement has no peak"),
    ],
)
def test_failed_job_is_never_verified(prediction, measurement, expected):
    verification = make_verification(prediction, measurement)
    assert expected in verification.failed["lora"]
    assert verification.summarize().startswith("unverified") and "lora failed" in verification.summarize()


def test_skipped_job_is_named_and_skipped_jobs_alone_verify_nothing():
    verification = make_verification(make_row(), Columns(status=Status.SKIPPED, error="no bfloat16"))
    assert verification.skipped == {"lora": "no bfloat16"}
    assert verification.summarize().startswith("verified") and "skipped: lora" in verification.summarize()
    assert dataclasses.replace(verification, compared={}).list_problems() == ["no job ran"]


def test_releases_coexist_and_other_code_invalidates_a_verification():
    stored = [make_verification(make_row(), torch_release=release) for release in ("2.11", "2.16")]
    for verification in (*stored, make_verification(make_row(), torch_release="2.14", code_digest="other")):
        write_verification(verification)
    assert [read_verification("l4", release) for release in ("2.11", "2.16", "2.14", "2.13")] == [*stored, None, None]
    assert read_verification("t4", "2.11") is None


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("{", "", "no verification .*JSON"),
        ('"measured_bytes": 10000', '"measured_bytes": 0', "compared.products.allocated.measured_bytes"),
        ('"failed"', '"other"', "failed: Field required"),
        ('"l4"', '"t4"', "it verifies card=t4 .* does not match its file name"),
    ],
)
def test_damaged_file_is_named(old, new, expected):
    path = write_verification(make_verification(make_row(), torch_release="2.16"))
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=rf"l4\.torch-2\.16\.json: .*{expected}.*delete it"):
        read_verification("l4", "2.16")


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        (("h100", None, "2.11.0+cu130", None), None),
        ((None, "2.11", "2.16.0", None), None),
        (("h200", "2.12.1", "2.11.0", None), "card h200 is unverified with torch 2.12: to check a card, run `vrams"),
        ((None, None, "2.16.0", None), "card h200 (the default) is unverified with torch 2.16"),
        (("l4", None, "2.11.0", None), "card l4 is unverified with torch 2.11"),
        (("mine:8000MiB:h100", None, "2.11.0", None), "card mine is unverified"),
        (("h100", None, "2.11.0", "unverified: lora failed"), "card h100 is unverified: lora failed."),
        (("l4", None, "2.16.0", f"verified on {platform.node()}, within 1.0%"), "l4 is verified here, within 1.0%"),
        (("l4", None, "2.16.0", "verified on other-node, within 1.0%"), "l4 is verified on other-node, within 1.0%"),
    ],
)
def test_note_depends_on_card_torch_and_verification(stack, expected):
    notes = get_verification_notes([PredictedStack(*stack)] * 2)
    assert [expected in note for note in notes] == ([True] if expected else [])


def test_show_and_report_use_the_stored_rows_and_not_the_local_verification(here):
    write_verification(make_verification(make_row(), card="t4", torch_release="2.13"))
    figures = {"source": "predicted", "peak_allocated_bytes": 2**30, "cap_bytes": 2**33}
    summaries = {"l4": "verified on other-node, within 0.4%", "t4": None, "a40": None}
    folder = folder_of(here / "out", [trial({"card": c}, verification=s, **figures) for c, s in summaries.items()])
    invoke("report", folder, "-o", "report.md")
    shown = join_lines(invoke("show", folder).stdout)
    assert "cards t4, a40 is unverified with torch 2.13" in shown
    for text in (shown, (here / "report.md").read_text()):
        assert "l4 is verified on other-node, within 0.4%" in text and "verified here" not in text


def test_predictions_and_plans_report_a_new_verification():
    write("t.py", TASK_SOURCE)
    arguments = ("predict", "t.py:task", "card=l4,a40", "for_torch=null,2.12", "--out", "out")
    before = rows(*arguments)
    assert {(row["verification"], "torch" in row["warnings"]) for row in before} == {(None, False)}

    write_verification(make_verification(make_row(allocated=10_035)))
    text = join_lines(vramsweep(*arguments).stdout)
    assert f"card l4 is verified here, within 0.4% (2 jobs with torch {INSTALLED_RELEASE})" in text
    assert "cards l4, a40 is unverified with torch 2.12" in text
    assert f"card a40 is unverified with torch {INSTALLED_RELEASE}" in text
    new_rows = [row for row in load("out").to_dicts() if row["row_id"] not in {old["row_id"] for old in before}]
    assert [(row["card"], row["for_torch"]) for row in new_rows] == [("l4", None)]

    plan_text = join_lines(vramsweep("plan", "t.py:task", "card=l4,a40", "batch_size=1", "--out", "plan").stdout)
    assert plan_text.count("card l4 is verified here, within 0.4%") == plan_text.count("card a40 is unverified") == 1


def test_calibrate_replaces_a_damaged_file_and_stores_a_failure_for_an_unknown_gpu():
    card = "example-8gb:8000MiB:rtx-4070"
    write(get_path(card, INSTALLED_RELEASE), "damaged")
    script = write("calibrate.py", CALIBRATE_WITHOUT_GPU)
    done = subprocess.run([sys.executable, "-P", script, "--card", "rtx-4070"], capture_output=True, text=True)
    assert done.returncode == 1 and "error: the kernels could not be timed" in done.stderr, done.stderr
    text = join_lines(done.stdout)
    assert "cudnn was skipped: torch has no cudnn attention kernel for this device in float16" in text
    assert "math failed: the measurement has no peak allocated or no peak reserved memory" in text
    assert f"Predictions for card={card} report this result" in text

    write("t.py", TASK_SOURCE)
    assert rows("predict", "t.py:task", f"card={card}")[0]["verification"].endswith("math failed")


def test_every_job_fits_an_8_gb_card_and_a_t4_skips_only_what_it_lacks(here):
    cases = [case | {"repeat": name} for name, case in create_jobs(here, "float16").items()]
    sweep = write("jobs.json", json.dumps({"params": {"card": "t4", "memory_limit": "6GiB"}, "cases": cases}))
    not_ok = {row["repeat"]: row["status"] for row in rows("predict", sweep) if row["status"] != "ok"}
    assert not_ok == dict.fromkeys(("products", "attention-cudnn", "attention-flash"), "skipped")


def test_products_job_runs_on_a_card_with_bfloat16():
    assert trial_of("orchestrator.tasks.verification:run_products", predict=True, card="l4").status == "ok"
