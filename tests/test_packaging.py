"""The source package and the wheel built from it, installed as users do."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from support import released
from support.stock import stock_greedy

ROOT = Path(__file__).parents[1]
LITTER = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "*.so", "__pycache__")


pytestmark = pytest.mark.slow


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def test_a_wheel_built_from_the_source_package_runs_the_main_job(home, hub, tiny_k3, tmp_path):
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=LITTER)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
    shutil.rmtree(source)
    (wheel,) = (tmp_path / "dist").glob("*-cp311-abi3-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"deltafin"}
    packages = ("cli", "client", "daemon", "tiers", "warmer")
    modules = {path.relative_to(ROOT) for name in packages for path in (ROOT / name).rglob("*.py")}
    assert {f"deltafin/{module}" for module in modules} <= set(names)
    page = {path.relative_to(ROOT) for path in (ROOT / "client/server/page/static").iterdir()}
    assert {f"deltafin/{file}" for file in page} == {n for n in names if "/page/static/" in n}
    assert sum(name.endswith(".abi3.so") for name in names) == 3

    # A new environment, which sees this one's packages but not its link to the checkout.
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    (site,) = (tmp_path / "env").glob("lib/python*/site-packages")
    install = ["pip", "install", "--python", tmp_path / "env/bin/python", "--no-deps", "--no-index"]
    run(sys.executable, "-m", "uv", *install, wheel)
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert_chats(tmp_path / "env/bin", hub, tiny_k3)


@pytest.mark.stress
@pytest.mark.parametrize("what", ["a wheel", "a git URL"])
@pytest.mark.parametrize("installer", [("uv", "tool"), ("pipx",)], ids=["uv", "pipx"])
def test_an_installer_puts_a_deltafin_on_the_path(home, hub, tiny_k3, tmp_path, installer, what):
    """It downloads every dependency, in its latest release. The git URL has the last commit."""
    wanted = f"git+{ROOT.as_uri()}"
    places = dict.fromkeys(("UV_TOOL_BIN_DIR", "PIPX_BIN_DIR"), "bin")
    places |= {"UV_TOOL_DIR": "tools", "PIPX_HOME": "tools", "PIPX_MAN_DIR": "man"}
    variables = released.environment() | {name: str(tmp_path / at) for name, at in places.items()}
    if what == "a wheel":
        source = shutil.copytree(ROOT, tmp_path / "source", ignore=LITTER)
        run(sys.executable, "-m", "build", "--no-isolation", "--wheel", source)
        (wanted,) = source.glob("dist/*.whl")
        variables["CC"] = "false"
    run(sys.executable, "-m", *installer, "install", wanted, env=variables, cwd=tmp_path)
    assert_chats(tmp_path / "bin", hub, tiny_k3)


def assert_chats(folder, hub, tiny_k3):
    hub.publish("test/k3", tiny_k3)
    chat = ["deltafin", "chat", "Hi", "--json", "--model", "test/k3", "--max-new", "3"]
    variables = released.environment() | {"PATH": f"{folder}:/usr/bin:/bin"}
    result = run(*chat, "--backend", "native", cwd="/", env=variables)
    assert "Back end: native" in result.stderr and "missing" not in result.stderr
    answer = json.loads(result.stdout)
    assert answer["output_ids"] == stock_greedy(tiny_k3, answer["prompt_ids"], 3)[0]
