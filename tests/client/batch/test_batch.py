import codecs
import json

import pytest

from deltafin.client import DeltafinError
from deltafin.client.batch.input import read_lines
from deltafin.client.batch.results import Results
from deltafin.client.batch.run import Batch
from deltafin.tiers.errors import PoolError, StoreError
from support.internals import engine_of

TEXT = '{"id": "é", "prompt": "a\u2028b", "max_new": 3}\n{"prompt": "x"}\n{"prompt": "x"}\n'


def lines_of(*requests):
    return read_lines("\n".join(map(json.dumps, requests)).encode(), "in")[0]


def results_in(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda each: each["line"])


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n\r\n").encode(),
        TEXT.encode("utf-16"),
        TEXT.replace(": ", ":").replace("\n", " \r").rstrip().encode(),
    ],
)
def test_the_way_that_a_file_is_saved_changes_no_request(data):
    expected, got = (read_lines(each, "in")[0] for each in (TEXT.encode(), data))
    assert [(line.key, line.fields) for line in got] == [(e.key, e.fields) for e in expected]
    assert len({line.key for line in got}) == 3


def test_openais_batch_lines_are_read_and_idle_fields_named():
    body = {"model": "gpt", "messages": [], "max_tokens": 5.0, "stop": None, "temprature": 1}
    body |= {"logprobs": True, "top_logprobs": 2}
    data = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/x", "body": body}).encode()
    (line,), warnings = read_lines(data, "in")
    assert [line.fields[name] for name in ("id", "max_new", "logprobs")] == ["a", 5, 2]
    assert (line.problem, len(warnings)) == (None, 2)
    assert "Did you mean temperature?" in warnings[1]


@pytest.mark.parametrize(
    "text",
    [
        '[{"prompt": "a"}, {"prompt": "b"}]\n',
        '\ufeff[\r\n{"prompt": "a"},\r\n{"prompt": "b"}\r\n]',
        '{\n  "prompt": "a"\n}\n',
    ],
    ids=["array", "array on lines", "indented object"],
)
def test_a_file_of_plain_json_is_refused_as_a_whole(text):
    with pytest.raises(DeltafinError, match=r"^in is one JSON .*jq -c"):
        read_lines(text.encode(), "in")


def test_a_bad_line_spoils_no_other():
    bad = [b"{", b"[]", b"\xff", b"{}", b'{"prompt": "a", "tools": []}', b"[" * 10**5]
    bad.append(b'{"prompt": "a", "max_new": 1, "max_tokens": 2}')
    *refused, good = read_lines(b"\n".join([*bad, b'{"prompt": "a"}']), "in")[0]
    assert [bool(line.problem) for line in refused] == [True] * len(bad)
    assert (good.number, good.problem) == (len(bad) + 1, None)


def test_results_cut_at_any_byte_lose_only_their_last_line(tmp_path):
    path = tmp_path / "out.jsonl"
    with Results(path, "m") as results:
        results.add("a", {"line": 1})
        results.add("b", {"line": 2})
    whole = path.read_bytes()
    first = whole.index(b"\n")
    for data in [*(whole[:end] for end in range(len(whole))), whole[: first + 1] + bytes(9)]:
        path.write_bytes(data)
        with Results(path, "m") as results:
            assert len(results.errors) == data.count(b"}")
            for number, key in enumerate("ab", start=1):
                if key not in results.errors:
                    results.add(key, {"line": number})
        assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("text", "sentence"),
    [
        ("My thesis", "not a batch's result"),
        ('{"prompt": "a"}\n', "not a batch's result"),
        ('{"version": 1, "key": "a", "model": "other"}\n', "holds answers of other"),
        ('{"version": 2, "shape": "new"}\n', "has format 2"),
        ('{"version": 2, "shape": "new"}', "has format 2"),
    ],
)
def test_another_file_is_refused_untouched(tmp_path, text, sentence):
    (path := tmp_path / "out").write_text(text)
    with pytest.raises(DeltafinError, match=sentence):
        Results(path, "m")
    assert path.read_text() == text


def test_two_batches_cannot_write_one_file(tmp_path):
    with Results(tmp_path / "out", "m"), pytest.raises(DeltafinError, match="Another batch"):
        Results(tmp_path / "out", "m")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, StoreError])
def test_a_stopped_batch_goes_on_in_the_middle_of_its_answers(
    plain, tmp_path, failure, monkeypatch
):
    model, path, passes = plain("tiny_granite"), tmp_path / "out.jsonl", []
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    requests = {"prompt": "a", "max_new": 2}, {"prompt": [9], "temperature": 2}, {"prompt": [-1]}
    lines = lines_of(*requests, {"id": "chat", "messages": messages})

    run = engine_of(model).run

    def failing(*args):
        passes.append(1)
        if len(passes) > 4:
            raise failure("The drive is gone.")
        run(*args)

    with monkeypatch.context() as patch, Results(path, "m") as results:
        patch.setattr(engine_of(model), "run", failing)
        try:
            Batch(model, results, {"max_new": 8}).run(lines, parallel=4)
        except KeyboardInterrupt:
            model = plain("tiny_granite")
    assert [(each["line"], "error" in each) for each in results_in(path)] == [(1, False), (3, True)]
    with Results(path, "m") as results:
        Batch(model, results, {"max_new": 8}).run([lines[1], lines[3]], parallel=4)
    _, sampled, _, chat = results_in(path)
    alone = model.complete([9], max_new=8, temperature=2, seed=sampled["seed"]).finish()
    assert (sampled["output_ids"], sampled["text"]) == (alone.output_ids, alone.text)
    assert (chat["id"], chat["text"]) == ("chat", model.chat(messages, max_new=8).finish().text)
    assert chat["stats"]["passes"] == 3
    assert [each.name for each in tmp_path.iterdir()] == ["out.jsonl"]


def test_a_lost_pool_ends_a_batch_instead_of_failing_each_line(plain, tmp_path, monkeypatch):
    model, passes = plain("tiny_granite"), []

    def lost(*_):
        passes.append(1)
        raise PoolError("Host 2 is lost.")

    monkeypatch.setattr(engine_of(model), "run", lost)
    with Results(tmp_path / "out", "m") as results, pytest.raises(PoolError):
        Batch(model, results, {}).run(lines_of(*[{"prompt": "a"}] * 5), parallel=1)
    assert len(passes) == 1 and not results.errors


def test_openais_efforts_become_deltafins():
    asked = ({"messages": [], "reasoning_effort": each} for each in ("none", "medium", "high"))
    assert [line.fields["effort"] for line in lines_of(*asked)] == ["off", "medium", "high"]
