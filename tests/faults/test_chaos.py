import subprocess
import sys
from pathlib import Path

import pytest

CHAOS = Path(__file__).parents[2] / "benchmarks" / "chaos.py"


@pytest.mark.slow
def test_a_short_chaos_run_ends_bit_identical(tmp_path):
    command = [sys.executable, CHAOS, "--faults", "5", "--seed", "3", "--zero", "3", "--folder", tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0 and "bit-identical" in ended.stdout, ended.stdout + ended.stderr
