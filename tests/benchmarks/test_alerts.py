import json

from benchmarks import alerts


def test_each_confirmed_finding_is_timed_to_its_arrival(shared, capsys):
    alerts.main(["strawberry", "--data", str(shared / "data" / "strawberry"), "--photos", "12"])
    times = json.loads(capsys.readouterr().out)
    assert times["alerts"] > 0
    assert 0 < times["p50"] <= times["p99"]
