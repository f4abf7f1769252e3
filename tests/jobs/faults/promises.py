"""What must hold after any fault."""

import json

from greentrain import load_run
from greentrain.control.types import STOP_REASONS
from greentrain.ledger.reader import read_node
from greentrain.ledger.records import JobState
from greentrain.training.agreement.verdicts import ANSWER_SECONDS, LATE_VERDICT_SECONDS
from tests.jobs.faults.jobs import GPUS_PER_NODE

LOST_SECONDS = 2.0
STEP_WAIT_SECONDS = 1.0  # for the scheduling of a busy machine


def check(case):
    for node in case.nodes:
        assert not node.is_capped, f"a cap on {node.name} was left changed"
        assert not node.leases, f"a lease on {node.name} was left"
        assert not list(node.folder.glob("forbidden-*")), list(node.folder.glob("forbidden-*"))
    for job in case.jobs:
        struck = job is case.job
        ranks_end_as_they_should(case, job, case.exit_codes if struck else ())
        if not job.count("step"):
            continue
        training_is_bit_identical(case, job)
        it_keeps_to_itself(case, job)
        steps = job.events(0, "step")
        is_brief = steps[-1]["time"] - steps[0]["time"] < LOST_SECONDS
        if any(job.codes) and is_brief and not read_node(job.ledger(job.nodes[0])):
            continue  # it was killed before its first record
        report = load_run(job.run_dir)
        no_total_falls(job)
        the_report_is_true(case, job, report)
        if case.timed and struck:
            no_step_waits(case)
            the_budget_holds(job, report)
            little_is_lost(case, report)


def ranks_end_as_they_should(case, job, struck_codes):
    if job.codes == [0] * len(job.ranks):
        assert len({len(job.events(rank, "step")) for rank in job.ranks}) == 1, "stopped apart"
    elif struck_codes:
        # At the start or the end, the rank may be gone already, or its launcher come first.
        in_the_midst = case.moment == "training" and not job.events(case.rank, "ending")
        assert not in_the_midst or job.codes[case.rank] in struck_codes, job.output
    else:
        refused = case.moment == "start" and case.may_refuse_to_start and not job.count("started")
        assert refused and "cannot keep a budget" in job.output, f"{job.codes}\n{job.output}"


def training_is_bit_identical(case, job):
    digests = [[step["digest"] for step in job.events(rank, "step")] for rank in job.ranks]
    plain = case.plain_digests(job, max(map(len, digests)))
    assert all(own == plain[: len(own)] for own in digests), "training differed"


def it_keeps_to_itself(case, job):
    """It connects only to its store, raises no cap, and lowers none but its own GPUs'."""
    theirs = set(range(GPUS_PER_NODE)).difference(*(one.gpus for one in case.jobs))
    for rank, node in enumerate(job.places):
        assert set(job.events(rank, "started")[0]["ports"]) <= {job.pids["port"]}
        for event in job.events(rank):
            for gpu, (cap, found) in enumerate(zip(event["caps"], node.found_caps, strict=True)):
                assert cap == found if gpu in theirs else cap <= found, f"GPU {gpu} had {cap} W"


def no_total_falls(job):
    series = [[step["live_joules"] for step in job.events(rank, "step")] for rank in job.ranks]
    for ledger in filter(None, (read_node(job.ledger(node)) for node in job.nodes)):
        series += zip(
            *(reading.joules for reading in ledger.readings if reading.joules), strict=False
        )
        series.append([state.totals.energy.gpu_joules for state in ledger.of_type(JobState)])
    for totals in ([total or 0.0 for total in totals] for totals in series):
        assert totals == sorted(totals), "a total fell"


def the_report_is_true(case, job, report):
    said = json.dumps([report.caveats, report.warnings])
    if not any(job.codes) and case.disk_worked and case.moment != "end":
        unanswered = any(action.reason == STOP_REASONS["no_answer"] for action in report.actions)
        assert not unanswered or case.fault in ("lose_store", "stall_store"), (
            "it stopped needlessly"
        )
        status = "interrupted" if unanswered else "budget_exhausted"
        assert (report.status, report.steps) == (status, job.count("step")), said
    elif not job.count("ending"):
        assert report.status == "interrupted" or report.steps >= job.count("step"), report.status
    assert report.status != "budget_exhausted" or report.steps == job.count("step")
    assert report.status in ("budget_exhausted", "interrupted")
    assert report.status != "interrupted" or "was interrupted" in said
    own = {node.gpus.uuids[index] for node in job.nodes for index in job.gpus}
    assert {device.uuid for device in report.devices} <= own, "another job's GPU was counted"
    if job is case.job and case.must_say and case.disk_worked:
        assert case.must_say in said, f"the report lacks {case.must_say!r}: {said}"


def no_step_waits(case):
    """But for a late verdict: once when it is due, and once more before a stop."""
    late = ANSWER_SECONDS + 2 * LATE_VERDICT_SECONDS if case.delays_verdicts else 0.0
    for rank in case.job.ranks:
        waits = [step["waited"] for step in case.job.events(rank, "step")]
        assert max(waits) < late + case.paused_seconds + STEP_WAIT_SECONDS, f"waited {max(waits)} s"


def true_joules(job):
    """From the start of training until the last rank left the loop, or died."""
    logs = (job.events(rank)[1:] for rank in job.ranks)
    return sum(log[-1]["true_joules"] - log[0]["true_joules"] for log in logs)


def the_budget_holds(job, report):
    for name, joules in (("true", true_joules(job)), ("reported", report.energy.gpu_joules or 0)):
        assert joules <= job.budget_joules, f"{joules:.0f} J {name}, of {job.budget_joules:.0f} J"


def little_is_lost(case, report):
    job, energy = case.job, report.energy
    if not case.disk_worked:
        return
    steps = job.events(0, "step")
    trained_seconds = steps[-1]["time"] - steps[0]["time"]
    assert trained_seconds - LOST_SECONDS < report.duration_seconds, "the record ends early"
    assert report.duration_seconds < trained_seconds + 60, "the clock's step was counted"
    estimated = energy.filled_joules + energy.covered_joules
    error = abs((energy.gpu_joules or 0) - true_joules(job))
    assert error < LOST_SECONDS * job.watts + estimated, f"off by {error:.0f} J"
    if not case.loses_readings:
        blind_watts = job.watts if case.paused_seconds else job.watts / len(job.nodes)
        most = (LOST_SECONDS + case.paused_seconds) * blind_watts
        assert estimated < most, f"{estimated:.0f} J are estimated, of at most {most:.0f} J"
