"""The `deltafin` command. Each of its commands has the module of its name in `commands`."""

from deltafin.cli.commands import bench, chats, drives
from deltafin.cli.commands.batch import batch
from deltafin.cli.commands.chat import chat
from deltafin.cli.commands.complete import complete
from deltafin.cli.commands.doctor import doctor
from deltafin.cli.commands.forget import forget
from deltafin.cli.commands.import_ import import_
from deltafin.cli.commands.list_ import list_
from deltafin.cli.commands.perplexity import perplexity
from deltafin.cli.commands.remove import remove
from deltafin.cli.commands.serve import serve
from deltafin.cli.commands.setup import setup
from deltafin.cli.commands.show import show
from deltafin.cli.commands.status import status
from deltafin.cli.commands.use import use
from deltafin.cli.commands.verify import verify
from deltafin.cli.commands.warm import warm
from deltafin.cli.shell.arguments import new_app
from deltafin.cli.shell.output import explaining, without_teardown
from deltafin.client.mlx_lm_import import import_only_its_models

_OLLAMAS = {
    "run": "deltafin chat --model",
    "pull": "deltafin setup",
    "ls": "deltafin list",
    "ps": "deltafin status",
    "rm": "deltafin remove",
    "stop": "deltafin serve --stop",
}

app = new_app("Runs mixture-of-experts models far larger than memory.", _OLLAMAS)
_GENERATING = chat, complete, batch, perplexity, forget, serve
for command in (
    *_GENERATING,
    list_,
    use,
    show,
    setup,
    import_,
    verify,
    remove,
    warm,
    status,
    doctor,
):
    app.command(command.__name__.removesuffix("_"))(command)
app.add_typer(chats.app, name="chats")
app.add_typer(drives.app, name="drives")
app.add_typer(bench.app, name="bench")


def main() -> None:
    import_only_its_models()
    without_teardown(lambda: explaining(lambda: app(prog_name="deltafin")))


if __name__ == "__main__":
    main()
