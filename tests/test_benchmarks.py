import re
import subprocess
import sys
from pathlib import Path


def test_the_gpu_check_is_rehearsed_on_the_cpu(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--work", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"([0-9]+) passed", done.stdout)[1]) > 20
    assert re.search(r"Extraction, of.* [0-9.]+ +0\.8.*\nRidge and PCA.* [0-9.]+ +30", done.stdout)
    assert not list(tmp_path.iterdir())
