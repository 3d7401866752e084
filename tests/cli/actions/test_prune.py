"""`setup --prune`, which can delete days of downloading."""

import sys

import pytest
import typer

from deltafin.cli.actions.setup import SetupOptions, set_up
from deltafin.tiers.census import census
from deltafin.tiers.errors import InputError
from support.store import REPO, unit_files


def run(**options):
    set_up(REPO, SetupOptions(False, False, [], None, None, None, False, **options), False)


@pytest.mark.slow
def test_nothing_is_deleted_or_changed_until_the_user_agrees(home, hub, tiny_granite, monkeypatch):
    hub.publish(REPO, tiny_granite)
    with pytest.raises(InputError, match="add --share"):
        run(prune=True, yes=True)
    run(share="1/2", prune=True)
    first = set(unit_files(home.root))
    with pytest.raises(InputError, match=r"outside share 2/2\? That share still lacks .* --yes"):
        run(share="2/2", prune=True)
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    monkeypatch.setattr(typer, "confirm", refuse)
    with pytest.raises(typer.Abort):
        run(share="2/2", prune=True)
    assert set(unit_files(home.root)) == first and census(home)[0].share == "1/2"
    run(share="2/2", prune=True, yes=True)
    assert first - set(unit_files(home.root)) and census(home)[0].share == "2/2"


def refuse(question, abort, err):
    if abort:
        raise typer.Abort
