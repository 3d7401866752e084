"""A chat template that is a module of mlx-lm, for checkpoints that come without one."""

import importlib
import importlib.util
import inspect
from pathlib import Path
from typing import Any

from deltafin.client.text.template import NoTemplateError, Template, load_template
from deltafin.client.text.tokenizers import files
from deltafin.client.text.turns import Fields, with_one_system

_PACKAGE = "mlx_lm.chat_templates"


class ModuleTemplate(Template):
    def __init__(self, path: Path, module: Any) -> None:
        super().__init__(path, "", {})
        self._apply = module.apply_chat_template
        self.source, self.names = inspect.getsource(module), {"enable_thinking"}
        self.renders_tools = self.renders_calls = True

    def _write(self, messages: list[Fields], tools: list[Fields], variables: dict[str, Any]) -> str:
        # It writes the tools after each system message, and nowhere else.
        messages = with_one_system(messages)
        if tools and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        # While thinking, it refuses a last answer that has no reasoning.
        is_bare = messages[-1]["role"] == "assistant" and not messages[-1].get("reasoning_content")
        return str(
            self._apply(
                messages,
                tools=tools or None,
                add_generation_prompt=self.opens_reply,
                enable_thinking=variables.get("enable_thinking", True) and not is_bare,
            )
        )


def load_any_template(folder: Path, with_tools: bool) -> Template:
    """The module that the tokenizer's config names, else the folder's own, else its type's."""
    if named := _module(folder / files.CONFIG, "chat_template_type"):
        return named
    try:
        return load_template(folder, with_tools)
    except NoTemplateError:
        if usual := _module(folder / "config.json", "model_type"):
            return usual
        raise


def _module(path: Path, key: str) -> ModuleTemplate | None:
    """A checkpoint can name only what mlx-lm has in that one package."""
    name = files.read_object(path).get(key) if files.is_present(path) else None
    if not (isinstance(name, str) and name.isidentifier()):
        return None
    if not importlib.util.find_spec(f"{_PACKAGE}.{name}"):
        return None
    module = importlib.import_module(f"{_PACKAGE}.{name}")
    return ModuleTemplate(path, module) if hasattr(module, "apply_chat_template") else None
