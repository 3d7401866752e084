"""`deltafin warm` and idle warming, with a hub on loopback."""

import codecs
import gzip
import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from deltafin.client import DeltafinError, ExpertStore
from deltafin.daemon.jobs.context import Cancelled, JobContext
from deltafin.daemon.jobs.idle import IdleJobs
from deltafin.daemon.jobs.runner import JobRunner
from deltafin.daemon.jobs.setup import set_up
from deltafin.daemon.jobs.warm import warm
from deltafin.daemon.models.opener import Opener
from deltafin.daemon.protocol import Open, Setup, find_daemon
from deltafin.daemon.protocol.jobs import Warm
from deltafin.tiers.census import census
from deltafin.tiers.names.origin import ALIASES, REVISIONS
from deltafin.tiers.remote import retries
from deltafin.warmer import idleness
from deltafin.warmer.idleness import MachineActivity, Sensors, parse_untouched
from deltafin.warmer.ranking import rank
from deltafin.warmer.traces.router_shape import RouterShape
from deltafin.warmer.warm_plan import make_plan
from support.running import catalog_of, run, run_json, stored_sizes, wait_until
from support.store import fail_after
from support.traces import draw_routes, lines_of, uses_of
from support.upstream import write_upstream

REPO = "test/k3"


@pytest.fixture
def place(home, hub, tiny_k3, tmp_path):
    """A streaming install and a trace of it. Jobs run in this process."""
    hub.publish(REPO, tiny_k3)
    home.prepare()
    opener, target, routing = Opener(home), Open(REPO, hub.url), RouterShape.of(REPO, tiny_k3)

    def job(**options):
        return JobContext(home, opener, target.hub, lambda _: None, lambda _: None, **options)

    def request(**options):
        plan = make_plan(home, REPO, [trace], **options)
        return Warm(target, plan.units, plan.uses.tolist())

    set_up(job(), Setup(target, "stream"))
    routes, trace = draw_routes(routing, 6), tmp_path / "trace.jsonl"
    trace.write_bytes(b"".join(lines_of(routing, routes)))
    hub.requests.clear()
    return SimpleNamespace(
        opener=opener,
        target=target,
        routing=routing,
        job=job,
        request=request,
        trace=trace,
        uses=uses_of(routing, routes),
        each=int(catalog_of(tiny_k3).sizes[-1]),
        local=lambda: census(home)[0].experts_local,
    )


def files_of(home):
    return {path: path.stat().st_mtime_ns for path in home.root.rglob("*")}


def test_a_rate_limit_holds_a_fetch_back_for_its_bytes(place, monkeypatch):
    pauses, request = [], place.request(budget=2 * place.each)
    monkeypatch.setattr(JobContext, "pause", lambda job, seconds: pauses.append(seconds))
    assert warm(place.job(), Warm(place.target, request.units, rate_limit=10)).fetched == 2
    # The pauses are not made here, so the last one is for all that came.
    assert max(pauses) == pytest.approx(2 * place.each / 10, rel=0.1)
    assert "not a size" in run("deltafin", "warm", "--fetch", "--rate-limit", "fast").stderr


@pytest.mark.slow
def test_a_plan_changes_nothing_and_a_fetch_follows_it_within_the_budget(place, home, hub):
    arguments = "deltafin", "warm", "--trace", place.trace
    before, plan = files_of(home), run_json(*arguments)
    assert (files_of(home), hub.requests, find_daemon(home)) == (before, [], None)
    ranked = [(each["layer"], each["expert"]) for each in plan["experts"]]
    scores = [place.uses[place.routing.layers.index(layer), expert] for layer, expert in ranked]
    assert scores == sorted(place.uses[place.uses > 0], reverse=True)
    assert scores == [each["score"] for each in plan["experts"]]
    assert (plan["bytes"], plan["fetched"]) == (len(ranked) * place.each, 0)

    first = run_json(*arguments, "--fetch", "--budget", 6 * place.each - 1)
    assert (first["experts"], first["fetched"], place.local()) == (plan["experts"][:5], 5, 5)
    assert run_json(*arguments, "--fetch")["fetched"] == len(ranked) - 5
    hub.stop()
    with ExpertStore.connect(REPO) as store:
        for layer, expert in ranked:
            with store.experts(layer=layer, ids=[expert]) as experts:
                assert experts[expert]


def test_a_trace_gives_the_same_plan_in_any_form_and_from_the_homes_folder(place, home):
    plan, text = make_plan(home, REPO, [place.trace]), place.trace.read_bytes()
    odd = codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n\r\n") + text[:20]
    place.trace.write_bytes(gzip.compress(odd))
    assert make_plan(home, REPO, [place.trace]).experts() == plan.experts()
    assert not make_plan(home, REPO).units
    home.traces.mkdir()
    place.trace.rename(home.traces / "old.jsonl.gz")
    assert make_plan(home, REPO).experts() == plan.experts()
    named_too = make_plan(home, REPO, [home.traces / "old.jsonl.gz"])
    assert (named_too.experts(), named_too.ranking.drop) == (plan.experts(), plan.ranking.drop)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--plan", "--fetch"), "--plan changes nothing"),
        (("--idle", "on", "--budget", "1G"), "by itself"),
        (("--model", "kimi-k3"), "deltafin setup kimi-k3 --stream"),
    ],
)
def test_what_cannot_be_done_is_refused_without_a_trace_in_the_home(home, arguments, message):
    result = run("deltafin", "warm", *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr
    assert not home.root.exists()


def test_a_warming_holds_still_for_a_chat_and_resumes_after_an_interruption(place, hub):
    request, looks = place.request(), []

    def unasked_s():
        if len(hub.requests) >= 8:
            looks.append(threading.current_thread())
        return 0 if looks else math.inf

    def work():
        with pytest.raises(Cancelled):
            warm(job, request)

    def workers():
        return {each for each in threading.enumerate() if each.name.endswith("(work)")} - earlier

    job, earlier = place.job(unasked_s=unasked_s), set(threading.enumerate())
    (thread := threading.Thread(target=work, name="warming", daemon=True)).start()
    wait_until(lambda: looks and set(looks) == workers())
    count, local, seen = len(hub.requests), place.local(), len(looks)
    wait_until(lambda: len(looks) >= seen + 12)
    assert (len(hub.requests), place.local()) == (count, local)
    job.cancelled.set()
    thread.join()
    left = len(request.units) - place.local()
    assert warm(place.job(), request).fetched == left > 0


def test_a_warming_says_that_it_waits_for_the_network(place, hub, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0.0,))
    request, job, told = place.request(), place.job(), []
    fail_after(monkeypatch, "admit", hub, 60)
    job.tell = told.append
    assert warm(job, request).fetched == len(request.units)
    total = len(request.units) * place.each
    assert {(each.label, each.total) for each in told} == {
        ("Warming", total),
        ("Waiting for the network", total),
    }


def test_at_its_cap_an_install_trades_cold_experts_for_hot_ones(place, home):
    model = place.opener.open(place.target, lambda *_: None, "known")
    first = len(model.catalog) - place.uses.size
    cap = int(stored_sizes(model.catalog)[:first].sum()) + 4 * place.each
    set_up(place.job(), Setup(place.target, "stream", cap=cap))
    cold = first + np.flatnonzero(place.uses == 0)[:3]
    warm(place.job(), Warm(place.target, cold.tolist()))
    ranking, request = make_plan(home, REPO, [place.trace]).ranking, place.request()
    assert (len(request.units), ranking.replaced) == (4, 3)
    assert warm(place.job(), request).fetched == 4
    assert set(first + np.flatnonzero(model.source.local()[first:])) == set(request.units)
    assert not make_plan(home, REPO).units


@pytest.mark.slow
def test_convert_by_itself_replaces_legacy_experts_and_fetches_nothing(hub, tiny_k3, tmp_path):
    hub.publish(ALIASES["kimi-k3"], tiny_k3, REVISIONS[ALIASES["kimi-k3"]])
    root = write_upstream(tiny_k3, tmp_path / "old", lambda _, expert: ("npz", None)[expert % 2])
    legacy = {path.stem for path in root.rglob("L*.npz")}
    assert legacy and run("deltafin", "import", root).returncode == 0
    hub.stop()
    assert run_json("deltafin", "warm", "--convert")["fetched"] == 0
    assert {path.name for path in root.rglob("L*-E*")} == {f"{stem}.bin" for stem in legacy}


@pytest.mark.parametrize("fields", [{"units": [0]}, {"units": [10**9]}, {"uses": [1]}])
def test_a_request_that_names_no_experts_is_refused(place, fields):
    with pytest.raises(DeltafinError, match="does not fit"):
        warm(place.job(), Warm(place.target, **fields))


def test_the_expected_drop_is_near_what_other_tokens_then_see():
    routing = RouterShape("", "", tuple(range(20)), 256, 8)
    seen, later = (uses_of(routing, draw_routes(routing, n, n)).ravel() for n in (100, 500))
    scores = seen.astype(np.float32)
    ranking = rank(scores, scores, np.zeros(len(seen), bool), most=2000, room=None)
    assert ranking.drop == pytest.approx(later[ranking.experts].sum() / later.sum(), abs=0.05)


def test_the_daemon_warms_only_when_wished_idle_and_on_mains(place, home, hub):
    home.traces.mkdir()
    place.trace.rename(home.traces / "trace.jsonl")
    jobs, idle = JobRunner(), {"is_on_mains": True, "load": 0.0, "untouched_s": None}
    now = SimpleNamespace(activity=idle, unasked_s=math.inf)
    warmer = IdleJobs(
        home,
        place.opener,
        jobs,
        lambda action: action(),
        lambda: now.unasked_s,
        lambda: MachineActivity(**now.activity),
    )

    def is_warming(unasked_s=math.inf, **changes):
        now.activity, now.unasked_s = idle | changes, unasked_s
        warmer.look()
        return bool(jobs.describe())

    assert not is_warming()
    assert run_json("deltafin", "warm", "--idle", "on")["idle"]
    hub.delay = 0.3
    for change in {"is_on_mains": False}, {"load": 0.9}, {"untouched_s": 3}, {"unasked_s": 3}:
        assert is_warming()
        assert not is_warming(**change)
    hub.delay = 0
    is_warming()
    wait_until(lambda: not jobs.describe())
    assert place.local() == np.count_nonzero(place.uses)


@pytest.mark.parametrize(("plugged", "is_on_mains"), [(True, True), (False, False), (None, False)])
def test_the_sensors_read_the_battery_and_trust_no_first_load(monkeypatch, plugged, is_on_mains):
    battery = SimpleNamespace(power_plugged=plugged)
    monkeypatch.setattr(idleness.psutil, "sensors_battery", lambda: battery)
    activity = Sensors().read()
    assert (activity.is_on_mains, activity.is_idle) == (is_on_mains, False)
    assert parse_untouched(b'  |   "HIDIdleTime" = 2500000000\n') == 2.5
