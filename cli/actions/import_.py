"""`deltafin import`."""

from pathlib import Path

from deltafin.cli.actions.drives import absolute
from deltafin.cli.actions.new_model import check_runs, say_ready
from deltafin.cli.shell.arguments import announced_settings
from deltafin.cli.shell.output import say
from deltafin.cli.shell.progress import Terminal
from deltafin.client.control.jobs import open_request, run_job
from deltafin.daemon.protocol.jobs import ForgetImport, Import
from deltafin.daemon.settings import upstream_root
from deltafin.tiers.errors import InputError
from deltafin.tiers.installed.recognition import recognise
from deltafin.tiers.names.origin import Origin


def import_folder(path: str | None, model: str | None, convert: bool, forget: bool) -> None:
    settings, path = announced_settings(), upstream_root() if path is None else path
    if not path:
        raise InputError("Name the folder to import, or set DELTAFIN_ROOT.")
    if forget:
        if model or convert:
            raise InputError("--forget goes with neither --model nor --convert.")
        with Terminal() as terminal:
            say(run_job(settings, ForgetImport(absolute(path)), terminal).lines[0])
        return
    found = recognise(path, model)
    folder = str(found.folder)
    target = open_request(settings, Origin(found.repo or folder))
    request = Import(target, folder, found.kind, found.revision, found.is_guess, convert, True)

    def check(name: str, described: Path) -> None:
        check_runs(name, described, settings)

    with Terminal() as terminal:
        done = run_job(settings, request, terminal, check=check)
    for line in done.lines:
        say(line)
    say_ready(settings, done.model or folder)
