"""With DELTAFIN_TEST_REQUIRE, which CI sets, no test can be left out unnoticed."""

import os
import subprocess
import sys

import pytest

from support.pools import TESTS


@pytest.mark.slow
def test_a_skipped_test_fails_in_a_worker_too(tmp_path):
    (tmp_path / "test_it.py").write_text("import pytest\ndef test_it(): pytest.skip('Absent.')")
    variables = os.environ | {"PYTHONPATH": str(TESTS), "DELTAFIN_TEST_REQUIRE": "1"}
    line = [sys.executable, "-m", "pytest", "-n", "1", "-p", "conftest"]
    done = subprocess.run(line, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert (done.returncode, "Every test must run" in done.stdout) == (1, True)
