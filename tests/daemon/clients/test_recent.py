from deltafin.daemon.clients.recent import RecentWork


def test_rates_uses_and_routes_are_of_the_last_seconds_only():
    recent = RecentWork()
    recent.note_routed("m", [(0, [1, 2]), (1, [3])], 0)
    recent.note_routed("m", [(1, [4])], 2)
    for now in range(6):
        recent.count(now, {"drive": 100 * now}, {"/d": 70 * now}, {"m": {"memory": 5 + now}})
    assert (recent.tiers.rates(), recent.drives.rates()) == ({"drive": 100}, {"/d": 70})
    assert recent.uses("m") == {"memory": 10}
    assert recent.routed("m", 2) == [(0, [1, 2]), (1, [4])]
    assert recent.routed("m", 4) == [(1, [4])]

    for now in range(6, 20):
        recent.count(now, {"drive": 500}, {"/d": 0}, {"m": {"memory": 10}})
    assert (recent.tiers.rates(), recent.drives.rates()) == ({"drive": 0}, {"/d": 0})
    assert (recent.uses("m"), recent.routed("m", 20)) == ({"memory": 0}, [])
