"""`deltafind keys`, and `trust`, `allow` and `revoke`, which change them."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from deltafin.cli.shell.arguments import Json, option
from deltafin.cli.shell.output import print_json, say

if TYPE_CHECKING:
    from deltafin.daemon.peers.keys import Keys

app = typer.Typer()

Key = Annotated[str, typer.Argument(metavar="KEY", help="The other host's public key.")]


@app.command()
def trust(
    address: Annotated[str, typer.Argument(metavar="tcp://HOST:PORT", help="Where it listens.")],
    key: Key,
) -> None:
    """On a client: learn the key of a host to read models from."""
    from deltafin.daemon.peers.keys import allow_command, parse_key
    from deltafin.tiers.names.addresses import parse_address

    keys, address, key = _keys(), parse_address(address), parse_key(key)
    own = keys.public()
    instead = ", in place of its earlier key" * keys.trust(address, key)
    say(f"{address} is trusted{instead}. To let this host in, run there:")
    print(allow_command(own), flush=True)
    say(f"Then, here: deltafin chat --store {shlex.quote(address)}")


@app.command()
def allow(key: Key, name: Annotated[str | None, option("WORD", "What to call it.")] = None) -> None:
    """On the host with the models: let another host read them."""
    from deltafin.daemon.peers.keys import parse_key

    name = _keys().allow(parse_key(key), name)
    say(f"{name} may read every model that `deltafin status` lists here, folders included.")


@app.command()
def revoke(which: Annotated[str, typer.Argument(metavar="NAME|ADDRESS|KEY")]) -> None:
    """Forget an allowed or a trusted key. An allowed host is shut out at once."""
    from deltafin.daemon.peers.source import forget_host
    from deltafin.daemon.settings import find_home
    from deltafin.tiers.names.addresses import is_hosted, parse_address

    gone = _keys().revoke(parse_address(which) if ":" in which else which.strip())
    for address in filter(is_hosted, gone):
        forget_host(find_home().models, address)
    say(f"Forgot the key of {' and '.join(gone)}.")


@app.command()
def keys(json: Json = False) -> None:
    """Show this host's public key, and those that it allows and trusts."""
    stored = _keys()
    own, peers = stored.public(), stored.peers()
    if json:
        print_json({"key": own, "allowed": peers.allowed, "trusted": peers.trusted})
        return
    print(f"{own}  this host")
    for what, table in (("allowed", peers.allowed), ("trusted", peers.trusted)):
        for name, key in sorted(table.items()):
            print(f"{key}  {what}: {name}")


def _keys() -> "Keys":
    from deltafin.daemon.peers.keys import Keys
    from deltafin.daemon.settings import find_home

    return Keys(find_home())
