"""The `deltafin` command."""

from deltafin.cli.commands import bench, generate, health, serve, store, warming
from deltafin.cli.shell.arguments import new_app, run

app = new_app("Runs mixture-of-experts models far larger than memory.")
for group in (generate, serve, store, warming, bench, health):
    app.add_typer(group.app)


def main() -> None:
    run(app, "deltafin")


if __name__ == "__main__":
    main()
