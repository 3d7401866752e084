"""What a batch tells of images that it cannot read."""

import json

from deltafin.client import load
from deltafin.client.batch.input import read_lines
from deltafin.client.batch.results import Results
from deltafin.client.batch.run import Batch
from support.running import Notes
from support.vision import HEIC, image_file, image_part, make_seeing_k3


def test_an_image_that_is_left_out_is_told_by_its_line_and_in_its_result(home, tmp_path):
    def line(image, role, **fields):
        messages = [
            {"role": "user", "content": [image_part(image)]},
            {"role": role, "content": "A"},
        ]
        return json.dumps({"messages": messages, "max_new": 1} | fields)

    given = [line(image_file(), "user"), line(HEIC, "user")]
    given.append(line(HEIC, "assistant", continue_final_message=True))
    lines, _ = read_lines("\n".join(given).encode(), "in")
    notes, out = Notes(), tmp_path / "out.jsonl"
    with load(make_seeing_k3(tmp_path / "k3"), observer=notes) as model, Results(out, "k3") as done:
        Batch(model, done, {}).run(lines, 1)
    sound, followed, prefilled = map(json.loads, out.read_text().splitlines())
    (warning,) = followed["warnings"]
    assert "HEIC" in warning and f"Line 2: {warning}" in notes.warned
    assert "warnings" not in sound and "HEIC" in prefilled["error"]
