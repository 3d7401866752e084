"""Makes the README's picture: runs its command in tmux, and draws what the terminal then shows.

Run it with .venv/bin/python, after `deltafin setup granite` and `deltafind stop`.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich._export_format import CONSOLE_SVG_FORMAT
from rich.console import Console
from rich.text import Text

COMMAND = 'deltafin chat "Why is the sky blue? Answer in one sentence." --memory 600MB'
PICTURE = Path(__file__).resolve().parents[1] / "docs" / "chat.svg"
COLUMNS = 100


def record() -> str:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    script = 'printf "$ %s\\n" "$1"; eval "$1"; tmux wait-for -S done; read _'
    with tempfile.TemporaryDirectory() as folder:

        def tmux(*words: str) -> str:
            command = ["tmux", "-u", "-f", os.devnull, "-S", f"{folder}/socket", *words]
            return subprocess.check_output(command, text=True, env=os.environ | {"PATH": path})

        tmux("new", "-d", "-x", str(COLUMNS), "-y", "40", "sh", "-c", script, "sh", COMMAND)
        try:
            tmux("wait-for", "done")
            return tmux("capture-pane", "-e", "-J", "-p").rstrip()
        finally:
            tmux("kill-server")


def draw(screen: str) -> str:
    console = Console(record=True, width=COLUMNS)
    console.print(Text.from_ansi(screen))
    # A picture on a page may load no font from elsewhere.
    plain = re.sub(r"@font-face \{\{.*?\}\}", "", CONSOLE_SVG_FORMAT, flags=re.DOTALL)
    return console.export_svg(title="", code_format=plain, unique_id="chat")


if __name__ == "__main__":
    PICTURE.write_text(draw(record()))
