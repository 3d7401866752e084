"""`deltafin complete`."""

from typing import Any

from deltafin.cli.commands.chat import Prompt, checked_options, read_prompt
from deltafin.cli.shell.arguments import Json
from deltafin.cli.shell.flags import OPTIONS, SETTINGS, given, with_flags
from deltafin.cli.shell.pooling import pooled


@with_flags(SETTINGS | OPTIONS, without=("effort", "think_budget"), max_new=256)
@pooled
def complete(prompt: Prompt = None, json: Json = False, **flags: Any) -> None:
    """Continue a text, with no chat format."""
    from deltafin.cli.actions.answers import Answers

    text, options = (
        read_prompt(prompt, "pipe all of it", may_be_blank=True),
        checked_options(flags, json),
    )
    with Answers(json, **given(flags, SETTINGS)) as answers:
        if note := answers.settings.sampling_note(options):
            answers.terminal.inform(note)
        options = answers.settings.with_sampling(options)
        answers.show_only(lambda: answers.model.complete(text, **options))
