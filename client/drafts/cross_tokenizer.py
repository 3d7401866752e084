"""Drafts from a model with another tokenizer. The two models exchange text.

The text may end inside a character, or inside what the draft model would take as one token. And
a token is given only once its word is over, since more text could have changed how that is cut.
"""

import bisect
import math
import re
from collections.abc import Iterator, Sequence

import numpy as np

from deltafin.client.drafts import small_model
from deltafin.client.drafts.drafter import Drafting, DraftToken
from deltafin.client.drafts.small_model import ModelDrafter, Reader, SmallModel, likeliest
from deltafin.client.text.tokenizers.base import Tokenizer

BROKEN = "\ufffd"
LONGEST_CHARACTER = 4
ANCHOR = 24
"""Characters of the text before a draft, with which the draft is encoded."""
_UNFINISHED = re.compile(r"(?:\W?[0-9A-Za-z\xc0-\u052f]{1,12}|\w{1,3}|\W{1,4})\Z")
"""The end of a text that more could cut anew. Scripts without spaces have short words."""
MOST_CHANCE = 0.98
"""The draft model cannot know how the main model will cut its text."""


class Decoder:
    """Gives the text of ids that do not stand first, where some tokenizers drop a space."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lead, self._skip = tokenizer.encode("a"), 0
        self._skip = len(self([]))

    def __call__(self, ids: Sequence[int]) -> str:
        stream = self._tokenizer.stream()
        return ("".join(map(stream.push, [*self._lead, *ids])) + stream.flush())[self._skip :]


def spell_alike(one: Tokenizer, other: Tokenizer, vocabulary: int) -> bool:
    first, second = Decoder(one), Decoder(other)
    return all(first([token]) == second([token]) for token in range(vocabulary))


def encode_after(tokenizer: Tokenizer, before: str, text: str) -> list[int]:
    """The ids of a text that does not stand first, with a cut between it and `before`."""
    for anchor in (before[-ANCHOR:], "\n", "0", ""):
        known, ids = tokenizer.encode(anchor), tokenizer.encode(anchor + text)
        if ids[: len(known)] == known:
            return ids[len(known) :]
    return []


class TextDrafter(ModelDrafter):
    def __init__(self, model: SmallModel, main: Tokenizer) -> None:
        super().__init__(model)
        self.main = main
        self.controls = {*model.stop_ids, *model.tokenizer.controls.values()}
        self.decode_main, self.decode_own = Decoder(main), Decoder(model.tokenizer)
        self._spellings = [self.decode_own([token]) for token in range(model.vocabulary)]
        self._sorted = sorted(range(model.vocabulary), key=self._spellings.__getitem__)

    def start(self) -> "_Translating":
        return _Translating(self)

    def extensions(self, token: int) -> list[int]:
        """The draft model's tokens whose text begins with this one's."""
        text = self._spellings[token]
        if not text or BROKEN in text:
            return [token]
        first, end = (
            bisect.bisect_left(self._sorted, bound, key=self._spellings.__getitem__)
            for bound in (text, text + "\U0010ffff")
        )
        return [each for each in self._sorted[first:end] if each not in self.controls] or [token]


class _Translating(Drafting):
    def __init__(self, drafter: TextDrafter) -> None:
        self._drafter = drafter
        self._reader = Reader(drafter.model)
        self._text = ""
        self._known = 0
        """The main model's ids that `_text` accounts for."""

    def draft_tokens(self, ids: Sequence[int]) -> Iterator[DraftToken]:
        if not self._known and len(seen := self._seen(ids)) > 2:
            # Not lazily, or the prompt's time would be taken for what every draft token costs.
            self._reader.logits(seen[:-2])
        return self._translate(ids)

    def _seen(self, ids: Sequence[int]) -> list[int]:
        """The text's whole characters, in the draft model's ids."""
        decode, model = self._drafter.decode_main, self._drafter.model
        window = small_model.window_of(model)
        start = max(self._known, len(ids) - 2 * window)
        ends = range(len(ids), max(start - 1, len(ids) - LONGEST_CHARACTER), -1)
        end = next((end for end in ends if not decode(ids[start:end]).endswith(BROKEN)), len(ids))
        self._text += decode(ids[start:end])
        self._known = end
        while len(seen := model.tokenizer.encode(self._text)) > window and len(self._text) > 1:
            self._text = self._text[-max(1, len(self._text) * window // (2 * len(seen))) :]
        return [token for token in seen if token < model.vocabulary]

    def _translate(self, ids: Sequence[int]) -> Iterator[DraftToken]:
        main, seen = self._drafter.main, self._seen(ids)
        # Ids that hold a part of a character are given already, and the draft must agree.
        given = list(ids[self._known :])
        starts: list[tuple[int, float]] = []
        done = length = 0
        for text, chance in self._write(seen) if seen else ():
            is_last = chance is None
            starts.append((length, 1.0 if chance is None else chance))
            if len(text) <= length and not is_last:
                continue
            length, tokens = len(text), encode_after(main, self._text, text)
            if tokens[: len(given)] != given:
                return
            word = None if is_last else _UNFINISHED.search(text)
            for token in tokens[len(given) : None if is_last else -1]:
                end = len(self._drafter.decode_main([*given, token]).rstrip(BROKEN))
                if word and end > word.start():
                    break
                given.append(token)
                chances = [chance for start, chance in starts if done <= start < end]
                yield DraftToken(token, MOST_CHANCE * math.prod(chances))
                done = max(done, end)

    def _write(self, seen: list[int]) -> Iterator[tuple[str, float | None]]:
        """The new text after each of the draft model's steps, with that step's chance.

        It comes once more, without a chance, if the draft model ends its text there.
        """
        drafter, decode = self._drafter, self._drafter.decode_own
        logits = self._reader.logits(seen, min(2, len(seen)))
        kept, new, cut, text, odds = seen, list[int](), 0, "", 1.0
        # The last token is chosen again among its extensions, as if the text had not been cut.
        if len(seen) > 1 and len(choices := drafter.extensions(seen[-1])) > 1:
            place, odds = likeliest(logits[0][np.array(choices)])
            if choices[place] != seen[-1]:
                kept, new, cut = seen[:-1], [choices[place]], len(decode(seen[-1:]))
                yield (text := decode(new)[cut:].rstrip(BROKEN)), odds
                odds = 1.0
        while len(new) < small_model.MOST_STEPS:
            token, chance = likeliest(self._reader.logits(kept + new)[0] if new else logits[-1])
            if token in drafter.controls:
                yield text, None
                return
            new.append(token)
            text = max(text, decode(new)[cut:].rstrip(BROKEN), key=len)
            yield text, odds * chance
            odds = 1.0
