import re
import subprocess
import sys
from pathlib import Path

import pytest

import benchmarks
from benchmarks.__main__ import ON_REQUEST, USUAL, main

_SHARED_CODE = {"__init__", "__main__", "gpu_check", "harness", "synthetic"}


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("bench")


def test_every_benchmark_is_listed():
    modules = {path.stem for path in Path(benchmarks.__file__).parent.glob("*.py")}
    assert modules - _SHARED_CODE == {*USUAL, *ON_REQUEST}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*USUAL, *ON_REQUEST])
def test_a_benchmark_runs_at_a_tiny_size(name, work, capsys):
    main([name, "--rehearse", "--slow-peers", "--models", "gpt2", "--work", str(work)])
    _machine, *figures = capsys.readouterr().out.splitlines()
    assert re.search(r"[0-9]\.[0-9]", "".join(figures))
    assert not re.search(r"\bnan\b", "".join(figures))


@pytest.mark.slow
def test_the_gpu_check_is_rehearsed_on_the_cpu(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--work", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"([0-9]+) passed", done.stdout)[1]) > 20
    assert re.search(r"Extraction, of.* [0-9.]+ +0\.8.*\nRidge and PCA.* [0-9.]+ +30", done.stdout)
    assert not list(tmp_path.iterdir())
