"""Both campaigns for a server's files: its record, its locks and the page's token."""

import os
import random
import re
import signal
from functools import partial

import httpx
import psutil
import pytest
from faults.test_damage import Damage, damages_of, harm
from faults.test_failures import Case, begin, faults_of
from faults.world import KILL, REPO, campaign, samples

from deltafin.client.control.server_records import find_servers
from deltafin.client.server.page.token import owner_token
from support.running import wait_until

pytestmark = [pytest.mark.linux, pytest.mark.timeout(3600)]

START, STOP = "deltafin serve --detach", "deltafin serve --stop"
RECORD, TOKEN = "home/run/servers/*.json", "home/keys/page.json"
LOCKS = "home/run/servers/*.lock", "home/run/server.lock"


def never_served(world):
    world.ok(f"deltafin setup {REPO} --full")
    world.home.config.write_text("port = 0\n")


def served_before(world):
    never_served(world)
    return serving(world.ok(START))[1]


def serving(result):
    """The pid and the token that a start has printed, once that token has opened the page."""
    url, token = re.search(r"(http://\S+)/#token=(\S+)", result.errors).groups()
    headers = {"Authorization": f"Bearer {token}"}
    assert httpx.get(f"{url}/page/api/chats", headers=headers, trust_env=False).status_code == 200
    return int(re.search(r"\(pid (\d+)\)", result.errors)[1]), token


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def stop(world, pid):
    said = world.ok(STOP).errors
    assert f"(pid {pid}) has stopped" in said and not is_running(pid)


def start_again(world, pid):
    result = world.ok(START)
    assert "already running" in result.errors and serving(result)[0] == pid
    stop(world, pid)


def kill(world, pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not (is_running(pid) or find_servers(world.home)))


def next_token(world):
    """That of the next server, which also clears away whatever the last one left."""
    pid, token = serving(world.ok(START))
    assert [record.pid for record in find_servers(world.home)] == [pid]
    stop(world, pid)
    assert list(world.home.servers.iterdir()) == []
    assert owner_token(world.home) == token
    return token


def damage(world, fault):
    harmed, then = fault
    token = world.reset(served_before)
    pid, _ = serving(world.ok(START))
    (path,) = world.root.glob(harmed.file)
    harm(path, harmed)
    try:
        then(world, pid)
    finally:
        if is_running(pid):  # No command may be able to find it.
            kill(world, pid)
    found = next_token(world)
    is_new = sum(ours != theirs for ours, theirs in zip(found, token, strict=True)) > 1
    assert found == token or (harmed.file == TOKEN and is_new)
    return True


@samples(1)
def test_a_server_is_found_and_stopped_whichever_of_its_files_is_damaged(
    world, most, record_property
):
    rng = random.Random(0)
    harms = [*damages_of(RECORD, rng), *(Damage(lock, "delete") for lock in LOCKS)]
    faults = [(each, then) for each in harms for then in (stop, start_again, kill)]
    faults += [(each, stop) for each in damages_of(TOKEN, rng)]
    record_property("faults", campaign(world, faults[:most], partial(damage, world)))


def fail(world, case, fault):
    begin(world, case)
    before = [record.pid for record in find_servers(world.home)]
    if (result := world.run_with(fault, case.command)) is None:
        return False
    # A server that is killed as it starts leaves no word of why.
    result = world.insist(case.command, result=None if fault[0] == KILL else result)
    if case.command == START:
        stop(world, serving(result)[0])
    assert not any(map(is_running, before))
    token = case.check(world)
    assert world.made_by(case.start) in (None, token)
    world.stop(), world.ok("deltafind start --detach")
    world.assert_tidy()
    return True


FILES = "run/server|keys"
CASES = {
    "first start": Case(never_served, START, next_token, only=FILES),
    "later start": Case(served_before, START, next_token, only="keys"),
    "stop": Case(served_before, STOP, next_token, only=FILES, before=START),
}


@pytest.mark.stress
@pytest.mark.parametrize("name", CASES)
def test_a_server_starts_and_stops_whichever_file_operation_fails(world, name, record_property):
    faults = faults_of(world, CASES[name], random.Random(0))
    struck = campaign(world, faults, partial(fail, world, CASES[name]))
    record_property("faults", struck)
    assert struck > len(faults) // 2
