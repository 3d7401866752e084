"""The grammar of a generic model's replies, from its markers and the style of its calls."""

import json
import re

from deltafin.client.text.calls.styles import ARGUMENTS, NAME, CallStyle
from deltafin.client.text.control_escape import ControlEscape
from deltafin.client.text.grammar import ReplyShape, literal, reply_grammar
from deltafin.client.text.reasoning import HEADED, TO_SELF, TO_USER, ThinkMarkers
from deltafin.client.text.tokenizers.base import Tokenizer
from deltafin.tiers.errors import InputError


class GenericGrammar:
    def __init__(self, tokenizer: Tokenizer) -> None:
        # llguidance keeps these out of free text, and takes other added tokens for their bytes.
        tags = {name: id_ for name, id_ in tokenizer.added.items() if re.fullmatch("<.*>", name)}
        self._escape = ControlEscape(tags | tokenizer.controls)

    def marked(
        self,
        shape: ReplyShape,
        style: CallStyle | None,
        markers: ThinkMarkers | None,
        is_open: bool,
    ) -> str:
        """With `markers` it may think first, and must end the reasoning if that `is_open`."""
        thinking, calls, rules = "", "", list[str]()
        if markers:
            thought = self._text_until("thought", markers.closing, rules)
            thinking = f"{thought} {self._spelled(markers.padding[3])}"
            if not is_open:
                thinking = f"({self._spelled(markers.padding[0] + markers.opening)} {thinking})?"
        if shape.calls and style:
            start, end = self._spelled(style.start), self._spelled(style.end)
            is_free = shape.schema is None and not shape.must_call
            first = self._text_until("preamble", style.start, rules) if is_free else start
            between = (
                f"{end} /\\n?/ {start}"
                if style.separator is None
                else self._spelled(style.separator)
            )
            calls = f"{first} call {f'({between} call)*' * shape.is_parallel} {end}"

        def call(name: str, arguments: str) -> str:
            assert style
            before, after = style.form.split(ARGUMENTS)
            head, tail = before.split(NAME)
            name = json.dumps(name)[1:-1] if head.endswith('"') else name
            head, tail, after = map(self._spelled, (head, tail, after))
            return f"{head} {literal(name)} {tail} {arguments} {after}"

        grammar = reply_grammar(shape, thinking, calls=calls, call=call, has_preamble=False)
        return "\n".join([grammar, *rules])

    def headed(self, shape: ReplyShape) -> str:
        if shape.calls:
            raise InputError(
                "This model's calls cannot be kept to a grammar; leave out the JSON format, "
                "strict and a tool_choice that requires a call."
            )
        thinking = f"({self._spelled(TO_SELF)} TEXT {self._spelled(HEADED[2] + HEADED[0])})?"
        # With thinking off, the prompt has the answer's header already.
        return reply_grammar(shape, thinking * shape.thinks, self._spelled(TO_USER) * shape.thinks)

    def _spelled(self, markup: str) -> str:
        return self._joined(self._escape.pieces(markup))

    def _text_until(self, name: str, marker: str, rules: list[str]) -> str:
        """Free text, and then the marker."""
        text, *rest = self._escape.pieces(marker)
        if rest:
            return f"TEXT {self._joined(rest)}"  # The free text takes what precedes its token.
        rules.append(f"{name}[lazy]: TEXT {self._joined([text])}")
        return name

    @staticmethod
    def _joined(pieces: list[str | int]) -> str:
        return " ".join(
            f"<[{it}]>" if isinstance(it, int) else literal(it) for it in pieces if it != ""
        )
