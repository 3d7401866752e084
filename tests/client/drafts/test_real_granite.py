import json

import pytest

from deltafin.client import load
from support.draft_models import eager, make_dspark
from support.real_drafter import find_smollm
from support.running import Notes

pytestmark = [pytest.mark.shared, pytest.mark.granite, pytest.mark.slow]


@pytest.mark.parametrize("kind", ["smollm", "itself", "dspark"])
def test_the_reference_ids_come_with_each_drafter(home, shared, granite_files, tmp_path, kind):
    draft = {
        "smollm": lambda: find_smollm() or pytest.skip("The hub's cache lacks SmolLM2."),
        "itself": lambda: granite_files,
        "dspark": lambda: make_dspark(tmp_path / "dspark", granite_files),
    }[kind]()
    cases, notes = json.loads((shared / "granite/golden.json").read_text())["cases"], Notes()
    drafted = accepted = 0
    with load(granite_files, draft=draft, memory="3GB", observer=notes) as model:
        for case in (case for case in cases if case["name"] in ("prose", "unicode")):
            reply = eager(model, 3).complete(case["prompt_ids"], max_new=24).finish()
            assert reply.output_ids == case["output_ids"][:24]
            drafted, accepted = drafted + reply.stats.drafted, accepted + reply.stats.accepted
    assert not notes.warned
    assert drafted > 20
    assert accepted >= {"smollm": 5, "itself": drafted - 3, "dspark": 0}[kind]
