"""`make gpu-check`: the doctor, every GPU test and the GPU benchmark, in under eight minutes and with no network.

It needs no installed actstore, only its dependencies, pytest and hypothesis. Each stage has a time limit, and one
that fails does not stop the next, so that a short loan of a GPU always ends with the table.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
_SECONDS = {"doctor": 30, "tests": 170, "benchmark": 270}
_LEAST_SHARE, _MOST_ANALYSIS_SECONDS = 0.8, 30


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check")
    parser.add_argument("--rehearse", action="store_true", help="At a small size on the CPU, with a stand-in for CuPy.")
    parser.add_argument("--work", type=Path, default=ROOT / ".bench", help="A folder on the disk to measure.")
    parser.add_argument("--measure-into", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.work) as work:
        if arguments.measure_into:
            _measure(Path(work), arguments.rehearse, arguments.measure_into)
        elif not _check(Path(work).absolute(), arguments.rehearse):
            sys.exit(1)


def _check(work: Path, rehearse: bool) -> bool:
    start, figures_file = time.monotonic(), work / "figures.json"
    has_gpu = _stage("doctor", "actstore", "doctor", "--gpus", "none" if rehearse else "all")
    if not has_gpu:
        return False
    test_flags = ["--rehearse-gpu"] if rehearse else []
    tests_pass = _stage("tests", "pytest", "tests/gpu", "-q", "--tb=short", "-p", "no:cacheprovider", *test_flags)
    flags = ["--work", str(work), "--measure-into", str(figures_file), *(["--rehearse"] if rehearse else [])]
    was_measured = _stage("benchmark", "benchmarks.gpu_check", *flags)
    figures = json.loads(figures_file.read_text()) if figures_file.exists() else {}
    share, seconds = figures.get("share", float("nan")), figures.get("seconds", float("nan"))
    rows = [
        ("Tests against the CPU", "pass" if tests_pass else "fail", "pass", tests_pass),
        ("Extraction, of the slower of model and disk", f"{share:.2f}", f"{_LEAST_SHARE}", share >= _LEAST_SHARE),
        (
            "Ridge and PCA over 14.8 GB, seconds",
            f"{seconds:.1f}",
            f"{_MOST_ANALYSIS_SECONDS}",
            seconds < _MOST_ANALYSIS_SECONDS,
        ),
    ]
    print(f"\n{'':<46}{'Measured':<10}{'Target':<8}")
    for name, measured, target, is_met in rows:
        verdict = "met" if is_met else "MISSED"
        print(f"{name:<46}{measured:<10}{target:<8}{'rehearsed' if rehearse else verdict}")
    print(f"This took {time.monotonic() - start:.0f} seconds. The targets are for an H100.")
    return tests_pass and was_measured


def _stage(name: str, *module_and_arguments: str) -> bool:
    print(f"\n== {name}", flush=True)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", *module_and_arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return process.wait(_SECONDS[name]) == 0
        except subprocess.TimeoutExpired:
            print(f"Stopped after {_SECONDS[name]} seconds.")
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def _measure(work: Path, rehearse: bool, out: Path) -> None:
    from benchmarks import gpu
    from benchmarks.harness import Bench

    size = gpu.REHEARSAL if rehearse else gpu.FULL
    bench = Bench(work, 1 if rehearse else 3, [], peers=False, disk_test_bytes=1 << (20 if rehearse else 32))
    figures = {"share": gpu.extraction_share(bench, size)}
    out.write_text(json.dumps(figures))
    out.write_text(json.dumps(figures | {"seconds": sum(gpu.analysis_seconds(bench, size))}))


if __name__ == "__main__":
    main()
