"""A home that the release made gets a vision tower with no new setup, and still opens there."""

from contextlib import closing

import pytest

from compatibility.user import User
from support.hub import LocalHub
from support.released import CHECKOUT
from support.store import REPO
from support.towers import loaded, published, tower_of, tower_shards
from support.vision import make_seeing_k3

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ASK = f"deltafin complete Hello --model {REPO} --max-new 3"


def test_a_released_install_gains_a_tower_and_still_answers_in_the_release(
    release, tmp_path, monkeypatch
):
    checkpoint = make_seeing_k3(tmp_path / "k3")
    with LocalHub() as hub, closing(User(tmp_path, hub, release)) as user:
        hub.publish(REPO, checkpoint)
        user.run(f"deltafin setup {REPO} --full")
        before = user.json(ASK)["output_ids"]
        user.upgrade(CHECKOUT)
        refusal = user.run(f"deltafin setup {REPO} --images", codes=(1,)).stderr
        assert "`deltafind stop`" in refusal
        user.run("deltafind stop")
        hub.requests.clear()
        for name in ("DELTAFIN_HOME", "HF_ENDPOINT", "HF_TOKEN"):
            monkeypatch.setenv(name, user.variables()[name])
        with tower_of(REPO) as tower:
            assert loaded(tower) == published(checkpoint)
        asked = {each.path.rpartition("/")[2] for each in hub.requests if each.range}
        assert asked == {shard.name for shard in tower_shards(checkpoint)}
        user.run("deltafind stop")
        user.upgrade(release)
        hub.requests.clear()
        assert user.json(ASK)["output_ids"] == before
        assert len(user.json("deltafin status")["models"]) == 1 and hub.requests == []
