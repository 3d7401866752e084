"""An answer's Markdown as HTML that runs nothing and loads nothing."""

import html
import re
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml

LONGEST = 300_000
"""Characters. More are shown as they are, since rendering holds the GIL that the model needs."""

_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


class _Markdown(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_LINK.match(url.strip()))


def _cell(_: Any, tokens: Any, index: int, *__: Any) -> str:
    """The page's policy forbids the `style` attribute, in which a column's alignment comes."""
    token = tokens[index]
    side = escapeHtml(str(token.attrGet("style") or "").partition(":")[2])
    return f'<{token.tag} class="align-{side}">' if side else f"<{token.tag}>"


_markdown = _Markdown("commonmark", {"html": False, "breaks": True})
_markdown.enable(["table", "strikethrough"]).disable("image")
_markdown.add_render_rule("th_open", _cell)
_markdown.add_render_rule("td_open", _cell)
_markdown.render("*")  # It compiles its rules at first use, which two threads must not do at once.


def html_of(text: str) -> str:
    return f"<pre>{html.escape(text)}</pre>" if len(text) > LONGEST else str(_markdown.render(text))
