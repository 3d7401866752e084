"""A token's log-probability, with those of its likeliest alternatives."""

from deltafin.client.arrays import Array
from deltafin.client.decoding.answer import Candidate, Logprob
from deltafin.client.decoding.sampling import likeliest, log_probabilities
from deltafin.client.text.tokenizers.base import Tokenizer


def logprob_of(token: int, logits: Array | None, count: int, tokenizer: Tokenizer) -> Logprob:
    """With `count` alternatives."""

    def spelling(each: int) -> str:
        stream = tokenizer.stream()
        return stream.push(each) + stream.flush()

    if logits is None:
        return Logprob(token, spelling(token), None)
    scores = log_probabilities(logits)
    top = (
        Candidate(each, spelling(each), float(scores[each])) for each in likeliest(scores, count)
    )
    return Logprob(token, spelling(token), float(scores[token]), tuple(top))
