import itertools
import random

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from deltafin.client.drafts import small_model
from deltafin.client.drafts.cross_tokenizer import Decoder, TextDrafter, spell_alike
from deltafin.client.footprint import Footprint
from deltafin.client.kernels.kv_cache import KVCache
from deltafin.client.text.tokenizers.base import load_tokenizer
from support.vocabularies import write_granite_tokenizer, write_k3_tokenizer

TEXT = (
    "the international station is northeast of the other stations, and it rains there: "
    "雨が降る 🌧 café naïve.\n\n  indented(line) = 12345\nthen the story returns to the station"
)
SIZES = {"granite": 515, "k3": 1100, "spaced": 600}


def write_spaced_tokenizer(folder, size):
    """As Llama 2's: a start id, a mark for spaces, and bytes for what it lacks."""
    inner = Tokenizer(models.BPE(byte_fallback=True))
    marking = pre_tokenizers.Metaspace(prepend_scheme="first")
    # SentencePiece learns no piece that joins a word with punctuation or a line break.
    cuts = pre_tokenizers.Punctuation(), pre_tokenizers.Split("\n", "isolated")
    inner.pre_tokenizer = pre_tokenizers.Sequence([marking, *cuts])
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(vocab_size=340, special_tokens=fallback, show_progress=False)
    inner.train_from_iterator([TEXT.encode("ascii", "ignore").decode()], trainer)
    plain = Tokenizer(inner.model)
    plain.pre_tokenizer = marking
    plain.add_special_tokens(["<s>"])
    start = [("<s>", plain.token_to_id("<s>"))]
    plain.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    plain.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    plain.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    writers = write_granite_tokenizer, write_k3_tokenizer, write_spaced_tokenizer
    found = {}
    for (name, size), write in zip(SIZES.items(), writers, strict=True):
        write(folder := tmp_path_factory.mktemp(name), size)
        found[name] = load_tokenizer(folder)
    return found


class Reciter:
    """Knows TEXT only as its own tokenizer cuts it. Off that path it stops."""

    context, footprint = 4096, Footprint(0, 0, 0)

    def __init__(self, tokenizer, vocabulary):
        self.tokenizer, self.vocabulary = tokenizer, vocabulary + 1
        self.stop_ids = [vocabulary]
        self.longest = 0
        self.learn(TEXT)

    def learn(self, text):
        self.known = self.tokenizer.encode(text)

    def make_cache(self):
        return [KVCache()]

    def run(self, ids, caches, scored):
        history = caches[0].cut(caches[0].offset)
        seen = history.extend(np.array(ids)[:, None, None])[0].ravel().astype(int).tolist()
        self.longest = max(self.longest, len(seen))
        logits = np.zeros((scored, self.vocabulary), np.float32)
        for row, end in enumerate(range(len(seen) - scored + 1, len(seen) + 1)):
            logits[row, self._next(seen[:end])] = 20
        return logits, [history]

    def _next(self, seen):
        is_known = self.known[: len(seen)] == seen and len(seen) < len(self.known)
        return self.known[len(seen)] if is_known else self.stop_ids[0]

    def close(self):
        pass


@pytest.mark.parametrize(("main", "small"), [*itertools.permutations(SIZES, 2)])
def test_a_model_that_knows_the_text_drafts_it_in_the_other_tokenizer(tokenizers, main, small):
    reciter = Reciter(tokenizers[small], SIZES[small])
    drafting = TextDrafter(reciter, tokenizers[main]).start()
    ids = tokenizers[main].encode(TEXT)
    if main == "spaced":
        reciter.learn(Decoder(tokenizers[main])(ids))  # With its start id spelled out.
    inside_character = inside_token = 0
    for cut in range(6, len(ids)):
        text = Decoder(tokenizers[main])(ids[:cut])
        seen = tokenizers[small].encode(text.rstrip("\ufffd"))
        proposed = [
            drafted.token for drafted in itertools.islice(drafting.draft_tokens(ids[:cut]), 4)
        ]
        known, spell = reciter.known[: len(seen)], Decoder(tokenizers[small])
        # Where a cut does more than shorten the last of its tokens, the reciter is lost.
        if seen[:-1] == known[:-1] and spell(known).startswith(spell(seen)):
            assert proposed == ids[cut : cut + 4]
            inside_character += text.endswith("\ufffd")
            inside_token += seen != known
    assert inside_character > 5
    assert inside_token > 0 or (main, small) == ("k3", "granite")


@pytest.mark.parametrize(("main", "small"), [*itertools.permutations(SIZES, 2)])
def test_any_ids_on_either_side_give_ordinary_draft_tokens_within_the_window(
    tokenizers, main, small, monkeypatch
):
    monkeypatch.setattr(small_model, "WINDOW", 40)
    rng, model = random.Random(0), Reciter(tokenizers[small], SIZES[small])
    model._next = lambda _: rng.randrange(SIZES[small])
    drafting, ids, proposed = TextDrafter(model, tokenizers[main]).start(), [], []
    for _ in range(60):
        ids += rng.choices(range(SIZES[main] + 5), k=rng.choice([1, 1, 2, 5, 200]))
        proposed += itertools.islice(drafting.draft_tokens(ids), 5)
    assert len(proposed) > 60
    assert all(0 <= token < SIZES[main] and 0 <= chance < 1 for token, chance in proposed)
    assert model.longest <= 40 + small_model.MOST_STEPS


def test_tokenizers_are_the_same_only_if_every_id_is(tokenizers, tmp_path):
    write_granite_tokenizer(tmp_path, 515)
    assert spell_alike(load_tokenizer(tmp_path), tokenizers["granite"], 515)
    write_granite_tokenizer(tmp_path, 516)
    assert not spell_alike(load_tokenizer(tmp_path), tokenizers["granite"], 515)
