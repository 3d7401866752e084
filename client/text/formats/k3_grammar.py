"""The grammar of a Kimi K3 reply."""

from deltafin.client.text.formats.k3_markup import Markup, escape
from deltafin.client.text.grammar import TEXT_RULE, ReplyShape, json_rule, literal


def k3_grammar(markup: Markup, shape: ReplyShape) -> str:
    def opening(text: str, rest: str = "") -> str:
        return f"<[{markup.open}]> {literal(text)} {rest} <[{markup.sep}]>"

    def closing(tag: str) -> str:
        return f"<[{markup.close}]> {literal(tag)} <[{markup.sep}]>"

    rules, end = [TEXT_RULE], closing("response")
    if shape.schema is not None:
        rules.append(json_rule("answer", shape.schema))
    if shape.must_call:
        reply = f"{end} calls"
    elif shape.schema is None:
        reply = f"TEXT {end}" + " calls?" * bool(shape.calls)
    else:
        reply = f"answer {end}" + f" | {end} calls" * bool(shape.calls)
    if shape.calls:
        forms = []
        for index, call in enumerate(shape.calls):
            body = "argument*"
            if call.is_strict:
                # The one form of a call in which a schema can be kept to as a whole.
                whole = opening('json type="object"')
                body = f"{whole} arguments_{index} {closing('json')}"
                rules.append(json_rule(f"arguments_{index}", call.schema))
            head = opening(f'call tool="{escape(call.name)}" index="', "INDEX")
            forms.append(f"{head} {body} {closing('call')}")
        argument = opening('argument key="', "KEY_AND_TYPE")
        rules += [
            f"calls: {opening('tools')} call{'+' * shape.is_parallel} {closing('tools')}",
            f"call: {' | '.join(forms)}",
            f"argument: {argument} TEXT {closing('argument')}",
            r'INDEX: /[1-9][0-9]{0,3}"/',
            r'KEY_AND_TYPE: /[^"]+" type="(string|number|boolean|null|object|array)"/',
        ]
    thinking = f"TEXT {closing('think')} {opening('response')}" * shape.thinks
    return "\n".join([f"start: {thinking} ({reply}) {closing('message')}", *rules])
