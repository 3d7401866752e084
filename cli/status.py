"""Prints the state of the daemon and of each model."""

import dataclasses
from typing import TYPE_CHECKING, Any

import msgspec

from deltafin.cli.shell import print_json, say
from deltafin.client.control import ask_daemon
from deltafin.daemon.protocol import Report, find_daemon
from deltafin.daemon.settings import find_home
from deltafin.tiers.errors import DaemonError
from deltafin.tiers.sizes import format_size

if TYPE_CHECKING:
    from deltafin.tiers.census import Holding


def show_status(as_json: bool, with_models: bool) -> None:
    home = find_home()
    daemon: dict[str, Any] | None
    try:
        report = ask_daemon(home)
        daemon, line = msgspec.to_builtins(report), _describe_daemon(report)
    except DaemonError as error:
        # The models can be counted without it.
        say(f"warning: {error}")
        address = find_daemon(home)
        daemon, line = (
            ({"pid": address.pid} if address else None),
            "running, but it cannot be asked",
        )
    result: dict[str, Any] = {"daemon": daemon, "home": str(home.root)}
    lines = [f"Daemon: {line}", f"Home:   {home.root}"]
    if with_models:
        from deltafin.tiers.census import census

        holdings = census(home)
        result["models"] = [dataclasses.asdict(holding) for holding in holdings]
        models = [_describe_model(holding) for holding in holdings] or ["none yet"]
        lines += [f"Model:  {model}" for model in models]
    if as_json:
        print_json(result)
    else:
        print("\n".join(lines))


def _describe_daemon(report: Report | None) -> str:
    if report is None:
        return "not running"
    budget = format_size(report.memory_budget)
    how = f"--memory {format_size(report.memory_setting)}" if report.memory_setting else "automatic"
    clients = f"{report.clients} client{'s' * (report.clients != 1)}"
    used = format_size(report.memory_used)
    return f"pid {report.pid}, {clients}, {used} of {budget} in use ({how})"


def _describe_model(holding: "Holding") -> str:
    if holding.problem:
        return f"{holding.name}: {holding.problem}"
    missing = f", {format_size(holding.bytes_missing)} not yet" if holding.bytes_missing else ""
    return (
        f"{holding.name}: {holding.experts_local:,} of {holding.experts_total:,} experts local, "
        f"{format_size(holding.bytes_total - holding.bytes_missing)} on the drive{missing}"
    )
