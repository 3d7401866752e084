"""What the released commit stored still opens, and what it documented gives the same results."""

from pathlib import Path

import pytest

from compatibility.comparing import differences
from compatibility.documented import documented, used
from compatibility.released_home import GRANITE, K3, OPENINGS
from compatibility.usage import USES
from support.released import CHECKOUT

# The first test to run also builds the release, and runs both sides.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def each_of(steps):
    return pytest.mark.parametrize("step", [step.__name__ for step in steps])


def results_of(run, step):
    if failure := run["steps"][step]["failure"]:
        pytest.fail(failure, pytrace=False)
    return run["steps"][step]["results"]


def assert_same(released, current):
    found = list(differences(released, current))
    assert released and not found, "\n".join(found[:40])


def test_each_side_runs_its_own_commands_and_daemon(release, released, current):
    def owners(imports):
        # The release is built below the checkout, so it is asked first.
        sides = release, CHECKOUT
        paths = (Path(path) for paths in imports.values() for path in paths)
        return {next(side for side in sides if p.is_relative_to(side.code)) for p in paths}

    assert owners(released["notes"]["imports"]) == {release}
    assert owners(released["notes"]["imports now"]) == {release}
    assert owners(current["notes"]["imports"]) == {release}
    assert owners(current["notes"]["imports now"]) == {CHECKOUT}


def test_the_released_home_has_all_that_is_to_be_opened(current):
    stored, batch = current["notes"]["stored"], current["notes"]["batch"]
    models = {model["source"]: model for model in stored["status"]["models"]}
    assert len([size for size in models[GRANITE]["bytes_on_drives"].values() if size]) == 2
    assert models[K3]["bytes_in_place"] == models[K3]["bytes_total"]
    assert models[K3]["int8"] == "built"
    assert stored["status"]["service"]
    assert stored["heat"]["experts"]
    assert stored["keys"][0]["allowed"] and stored["keys"][1]["trusted"]
    assert current["notes"]["chat"]["finish_reason"] == "length"
    assert "done" in [result["id"] for result in batch["done"]]
    assert "begun" not in [result["id"] for result in batch["done"]]


@each_of(OPENINGS)
def test_the_checkout_opens_what_the_release_stored_with_no_download(step, released, current):
    assert_same(results_of(released, step), results_of(current, step))
    assert current["steps"][step]["hub"] == []


@pytest.mark.parametrize("when", ["stored now", "stored after use"])
def test_the_checkout_finds_the_same_drives_models_heat_and_keys(when, current):
    assert_same(current["notes"]["stored"], current["notes"][when])


def test_a_released_model_gains_checksums_and_copies_that_count_as_unverified(current):
    copies = {manifest["name"]: manifest for manifest in current["notes"]["copies"]}
    for name in (GRANITE, K3):
        assert "config.json" in copies[name]["files"] and not copies[name]["is_verified"]


def test_the_released_service_file_starts_the_checkouts_daemon(current):
    manager, is_service = results_of(current, "service")["started"]
    assert manager and is_service


def test_the_last_chat_keeps_its_text_and_its_unfinished_answer(current):
    before, after = current["notes"]["chat"], results_of(current, "last_chat")["the rest"]
    assert after["prompt_ids"] == before["prompt_ids"]
    assert after["output_ids"][:-3] == before["output_ids"]


def test_a_half_done_batch_keeps_its_results_and_goes_on_with_its_begun_answer(current):
    before, results = current["notes"]["batch"], current["notes"]["batch now"]
    assert results[: len(before["done"])] == before["done"]
    assert sorted(result["id"] for result in results) == ["begun", "done", "waiting"]
    (result,) = (result for result in results if result["id"] == "begun")
    ids = before["begun"]["output_ids"]
    assert (result["seed"], result["output_ids"][: len(ids)]) == (before["begun"]["seed"], ids)


@pytest.mark.parametrize("case", ["granite", "k3", "k3, int8"])
def test_released_state_is_reused_only_if_it_gives_the_bits_of_a_fresh_computation(
    case, released, current
):
    assert released["notes"]["state now"][case]["from the release"]["cached_tokens"] > 300
    answers = current["notes"]["state now"][case]
    assert answers["fresh"]["cached_tokens"] == 0 < answers["from its own"]["cached_tokens"]
    for origin in "from the release", "from its own":
        assert answers[origin] | {"cached_tokens": 0} == answers["fresh"], (
            "The arithmetic has changed, but the key of saved state has not: change that too."
        )


def test_state_of_another_back_end_is_recomputed(current):
    assert current["notes"]["state now"]["granite"]["another back end"]["cached_tokens"] == 0


@each_of(USES)
def test_documented_use_gives_the_results_of_the_release(step, released, current):
    assert_same(results_of(released, step), results_of(current, step))


def test_the_comparison_uses_all_that_the_release_documents(release, released):
    listed = documented(release.source)
    found = used(released["used"], listed["commands and flags"])
    assert all(listed.values())
    assert {kind: left for kind in listed if (left := listed[kind] - found[kind])} == {}
