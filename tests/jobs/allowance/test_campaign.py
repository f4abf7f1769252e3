"""One small seed of the campaign."""

from tests.jobs.allowance import campaign
from tests.standins.node import FOUND_CAP_WATTS


def test_a_crowd_with_kills_and_stalls_keeps_to_the_allowance(tmp_path, monkeypatch):
    monkeypatch.setattr(campaign, "SECONDS_PER_RUN", 10.0)
    monkeypatch.setattr(
        campaign, "FAULTS", [("kill", "both"), ("stall", "both"), ("kill", "agent")]
    )
    # What is too little to start a run stays over, and here that is a large share.
    monkeypatch.setattr(campaign, "LEAST_USED", 0.7)

    budget, status, outcomes = campaign.run_seed(tmp_path, seed=0, runs=6)

    assert campaign.broken_promises(budget, status, outcomes) == [], outcomes
    assert status.left.joules <= 7 * FOUND_CAP_WATTS  # what a run needs to start
