"""The script of `make gpu`."""

import re
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
import pytest

from omni_backend.bench.cli import SUITES
from tests.support.recovery import is_running
from tests.support.server import ROOT, eventually
from tools.gpu_check import __main__ as script
from tools.gpu_check import parts, process
from tools.gpu_check.report import Report


@dataclass(frozen=True)
class Program(parts.Part):
    code: str

    def command(self, setup):
        return [sys.executable, "-c", self.code]

    def details(self, setup, outcome):
        return outcome.stdout


def run(tmp_path, chosen, seconds=300):
    path = tmp_path / "report.md"
    passed = script.run_parts(chosen, time.monotonic() + seconds, Report(path, "", list(chosen)), small=False)
    return passed, path.read_text()


def test_it_goes_on_after_a_crash_and_a_hang_and_writes_the_report_as_it_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.5)
    hang = "import subprocess, time; print(subprocess.Popen(['sleep', '60']).pid, flush=True); time.sleep(60)"
    chosen = {
        "crash": Program("", "import os; os.abort()"),
        "hang": Program("", hang, max_minutes=0.05),
        "last": Program("", f"print(open('{tmp_path}/report.md').read().replace('|', '!'))"),
    }
    passed, report = run(tmp_path, chosen)
    assert not passed
    for row in ("crash | FAILED: exit status -6", "hang | FAILED: out of time", "last | passed"):
        assert f"| {row} |" in report
    assert "! hang ! FAILED: out of time !" in report and "! last ! running !" in report
    child = int(re.search(r"^\d+$", report, re.M)[0])
    eventually(lambda: not psutil.pid_exists(child) or not is_running(psutil.Process(child)))


def test_the_budget_stops_the_running_part_and_no_other_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.5)
    monkeypatch.setattr(script, "MIN_SECONDS", 1)
    chosen = {"slow": Program("", "import time; time.sleep(60)"), "late": Program("", "print('it ran')")}
    passed, report = run(tmp_path, chosen, seconds=2)
    assert passed and "| slow | stopped: the budget ended |" in report
    assert "| late | not run: no time was left |" in report and "it ran" not in report


def test_the_report_has_each_check_and_why_it_failed(tmp_path):
    checks = "import pytest\ndef test_a(): assert 1 + 1 == 3\ndef test_b(): pytest.skip('no fp8')\ndef test_c(): pass"
    (tmp_path / "test_checks.py").write_text(checks)
    passed, report = run(tmp_path, {"checks": parts.Tests("", (str(tmp_path / "test_checks.py"),))})
    assert not passed and "assert (1 + 1) == 3" in report
    for row in ("`test_a` | FAILED", "`test_b` | skipped: no fp8", "`test_c` | passed"):
        assert f"| {row} |" in report


def test_every_benchmark_and_every_file_of_tests_that_a_real_gpu_can_run_is_in_a_part():
    assert {part.name for part in parts.PARTS.values() if isinstance(part, parts.Benchmark)} == set(SUITES["gpu"][0])
    selected = {each for part in parts.PARTS.values() if isinstance(part, parts.Tests) for each in part.selection}
    for file in (ROOT / "tests/cuda").glob("test_*.py"):
        only_simulated = "pytestmark = pytest.mark.simulated" in file.read_text()
        assert only_simulated != (str(file.relative_to(ROOT)) in selected), file


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_the_whole_script_runs_to_its_end_in_small_sizes(tmp_path):
    options = ["SMALL=1", "MINUTES=55", f"REPORT={tmp_path}/report.md", f"GPU_PYTHON={sys.executable}"]
    done = subprocess.run(["make", "gpu", *options], cwd=ROOT, capture_output=True, text=True)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, report
    assert all(f"| {name} | passed |" in report for name in parts.PARTS)
    figures = [line for line in report.splitlines() if line.startswith("| gpu |")]
    assert sum("largest pixel error" in line for line in figures) == 7
    assert all("% of m" in line for line in figures if "audio" not in line)
    assert report.count("The slowest kernels of") == len({line.split("|")[2] for line in figures}) + 1  # two handoffs
