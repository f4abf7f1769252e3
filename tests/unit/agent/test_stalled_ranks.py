"""Which ranks the lead names, from the stacks of 384 nodes."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from greentrain.agent.ipc.protocol import NodeReport, NodeStandstill, RankGroup
from greentrain.agent.lead.job_totals import JobTotals
from greentrain.agent.lead.stall_log import StallLog
from greentrain.agent.lead.standstill import job_standstill
from greentrain.agent.notices import Notices
from greentrain.control.types import StallSpan

WAITING = RankGroup(step=100, frames=("c10d.py:1 in all_reduce",), checksum=1, waits=True)
LOADING = RankGroup(step=100, frames=("data.py:2 in load",), checksum=2)


def job(odd, usual=WAITING, silent=None):
    totals = JobTotals("gpu")
    for index in range(384):
        ranks = tuple(range(8 * index, 8 * index + 8))
        groups = [replace(usual, ranks=tuple(rank for rank in ranks if rank not in odd))]
        groups += [replace(odd[rank], ranks=(rank,)) for rank in ranks if rank in odd]
        still = NodeStandstill(60.0, ranks=ranks, groups=tuple(g for g in groups if g.ranks))
        report = NodeReport(node=f"n{index}", index=index, seconds=1.0, standstill=still)
        totals.update(report, 0.0 if index == silent else 100.0)
    totals.charge_silent_nodes(100.0, 20.0)
    return totals


@pytest.mark.parametrize(
    ("odd", "silent", "behind"),
    [
        ({1234: LOADING}, None, "1234"),
        ({7: replace(WAITING, checksum=3)}, None, "7"),  # in another collective
        ({9: replace(WAITING, step=99), 20: LOADING}, None, "9"),
        ({5: replace(WAITING, step=101), 6: replace(WAITING, checksum=3)}, None, "6"),
        ({3: RankGroup(step=100, place="suspended", condition="is suspended")}, None, "3"),
        ({}, 383, "3064-3071"),
        ({}, None, ""),
        (
            {rank: replace(LOADING, checksum=rank) for rank in range(0, 3072, 3)},
            None,
            "0, 3, 6, 9, 12, 15, 18, 21, ...",
        ),
    ],
)
def test_the_odd_ranks_stand_out_in_a_short_message(odd, silent, behind):
    records, notices = [], Notices()
    log = StallLog(Path("run"), 1, records.append, notices)

    log.note(100.0, [StallSpan(40.0, 100, 1.0)], job(odd, silent=silent), lambda step: step)

    _, ranks = (notice.text for notice in notices.take_new())
    assert records[-1].ranks_behind == behind
    assert len(ranks.splitlines()) <= 10
    assert " more, after step 100:\n    c10d.py:1 in all_reduce" in ranks
    assert log.overview.count("in load") == sum(
        "load" in g.frames[0] for g in odd.values() if g.frames
    )


@pytest.mark.parametrize(
    ("odd", "usual", "works", "may_work"),
    [
        ({0: LOADING}, WAITING, False, False),
        ({0: replace(LOADING, is_aside=True, moves=True)}, WAITING, True, True),
        ({0: replace(LOADING, is_aside=True)}, WAITING, False, True),
        ({0: replace(LOADING, moves=True)}, WAITING, False, True),
        ({0: replace(WAITING, place="after", computes=True)}, WAITING, False, False),
        (
            {0: replace(LOADING, place="after", computes=True)},
            RankGroup(place="ended"),
            True,
            False,
        ),
        ({}, RankGroup(place="suspended"), True, False),
        ({}, RankGroup(place="prompt"), True, False),
    ],
)
def test_the_stacks_tell_work_from_a_hang(odd, usual, works, may_work):
    still = job_standstill(job(odd, usual).nodes.values(), 100.0)

    assert (still.is_working, still.may_be_working) == (works, may_work)
