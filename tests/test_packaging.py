"""The source package and the wheel built from it, run away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support.stock import stock_greedy

ROOT = Path(__file__).parents[1]
LITTER = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")


@pytest.mark.slow
def test_a_wheel_built_from_the_source_package_runs_the_main_job(home, hub, tiny_k3, tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=LITTER)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source]
    subprocess.run(build, check=True, capture_output=True)
    shutil.rmtree(source)
    (wheel,) = (tmp_path / "dist").glob("*.whl")

    # A new environment, which sees this one's packages but not its link to the checkout.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (site,) = (tmp_path / "env").glob("lib/python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site)
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"deltafin"}
    packages = ("cli", "client", "daemon", "tiers", "warmer")
    modules = {path.relative_to(ROOT) for name in packages for path in (ROOT / name).rglob("*.py")}
    assert {f"deltafin/{module}" for module in modules} <= set(names)

    hub.publish("test/k3", tiny_k3)
    chat = [tmp_path / "env/bin/python", "-m", "deltafin.cli.deltafin", "chat", "Hi", "--json"]
    chat += ["--model", "test/k3", "--max-new", "3", "--backend", "native"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(chat, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "Back end: native" in result.stderr
    answer = json.loads(result.stdout)
    assert answer["output_ids"] == stock_greedy(tiny_k3, answer["prompt_ids"], 3)[0]
