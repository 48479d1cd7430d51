"""The short form of the soak."""

import subprocess
import sys

import pytest

from benchmarks.server import ROOT


@pytest.mark.extended
@pytest.mark.timeout(1200)
def test_nothing_is_lost_or_doubled_while_parts_are_killed():
    sizes = ["--rollouts=1000", "--publishes=20", "--kills=4"]
    command = [sys.executable, "-m", "benchmarks.soak", *sizes]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1000 whole rollouts" in done.stdout
    assert all(f"killed {part}" in done.stdout for part in ("replica", "router", "weights"))
