"""Drafters and draft lengths whose behaviour a test decides."""

from deltafin.client.drafts.drafter import DraftToken
from deltafin.client.drafts.length import Draft, DraftLength
from deltafin.client.footprint import Footprint


class Scripted:
    """Drafts what `script(ids)` gives, and records the residuals that it is shown."""

    name, histories = "scripted", ()
    footprint = Footprint(state=0, per_position=0, per_row=0)

    def __init__(self, script, taps=()):
        self.script, self.taps, self.observed = script, taps, []

    def start(self):
        return self

    def close(self):
        pass

    def observe(self, residuals):
        self.observed.append(residuals)

    def draft_tokens(self, ids):
        return map(DraftToken, self.script(ids))


def knowing(sequence, wrong=lambda place: False, **options) -> Scripted:
    """It drafts `sequence`, but for another token at each place that is `wrong`."""
    spoiled = [token ^ 1 if wrong(place) else token for place, token in enumerate(sequence)]
    return Scripted(lambda ids: spoiled[len(ids) :], **options)


class Eager(DraftLength):
    """It takes three draft tokens, whatever they cost and however they fare."""

    def draft(self, proposed, most, tally):
        taken = [drafted for _, drafted in zip(range(min(3, most)), proposed, strict=False)]
        return Draft([drafted.token for drafted in taken], taken)
