"""A result is tied to the weights that made it, and reaches the file that was named."""

import json
import shutil

import pytest

from deltafin.client.batch.results import Begun, Results
from deltafin.tiers.errors import InputError
from deltafin.tiers.installed.install import Install
from support.running import run, run_json


def keys_in(path):
    return [json.loads(line)["key"] for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_a_resumed_batch_keeps_its_spine_and_refuses_other_weights(home, tiny_granite, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"

    def batch(count, *flags):
        source.write_text(
            "".join(f'{{"prompt": "Line {n}", "max_new": 1}}\n' for n in range(count))
        )
        return run("deltafin", "batch", source, target, "--model", tiny_granite, *flags)

    assert batch(1).returncode == 0
    assert run("deltafin", "setup", tiny_granite, "--spine", "int8").returncode == 0
    assert "holds answers of the original spine" in batch(2, "--spine", "int8").stderr
    assert batch(2).returncode == 0
    Install(next(home.models.glob("*/"))).note_mend()
    refused = batch(3)
    assert refused.returncode == 1 and "holds answers of other weights" in refused.stderr
    results = [json.loads(line) for line in target.read_text().splitlines()]
    assert [result["spine"] for result in results] == ["original"] * 2


def test_an_answer_that_other_weights_began_starts_again(tmp_path):
    for weights, is_kept in ("a.0", False), ("a.0", True), ("a.1", False):
        with Results(tmp_path / "out.jsonl", "m") as results:
            results.tie_to("original", weights)
            assert bool(results.begun) == is_kept
            results.begun["line"] = Begun([1], None)
            results.write_journal()


def test_results_of_the_first_release_go_on_with_a_warning(tmp_path):
    (path := tmp_path / "out.jsonl").write_text('{"version": 1, "key": "k", "model": "m"}\n')
    with Results(path, "m") as results:
        assert "does not say which weights" in results.tie_to("int8", "a.0")


def save_as_an_editor_does(path):
    shutil.copy(path, path.with_name("new"))
    path.with_name("new").replace(path)


@pytest.mark.parametrize(
    "change",
    [lambda path: path.unlink(), lambda path: path.rename(f"{path}.old"), save_as_an_editor_does],
    ids=["deleted", "renamed", "replaced"],
)
def test_results_reach_the_named_file_if_it_goes_away_meanwhile(change, tmp_path):
    with Results(path := tmp_path / "out.jsonl", "m") as results:
        results.add("one", {})
        change(path)
        results.add("two", {})
        change(path)
        results.follow()
        assert keys_in(path) == ["one", "two"]
        with pytest.raises(InputError, match="Another batch is writing"):
            Results(path, "m")


def test_results_that_were_cut_from_the_file_count_as_left(tmp_path):
    with Results(path := tmp_path / "out.jsonl", "m") as results:
        results.add("one", {})
        path.write_bytes(b"")
        results.add("two", {})
        assert list(results.errors) == keys_in(path) == ["two"]


@pytest.mark.slow
def test_an_unfinished_chat_is_not_finished_by_other_weights(home, tiny_granite):
    first = run_json("deltafin", "chat", "Hi", "--model", tiny_granite, "--max-new", 3)
    Install(next(home.models.glob("*/"))).note_mend()
    result = run("deltafin", "chat", "--continue", "--max-new", 2, "--json")
    assert "Other weights began the unfinished answer" in result.stderr
    assert json.loads(result.stdout)["output_ids"] == first["output_ids"][:2]
