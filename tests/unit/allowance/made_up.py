"""Runs that exist only as figures, and the side files that they would leave."""

from datetime import datetime, timezone

from greentrain.allowance.account import Account
from greentrain.allowance.status import create
from greentrain.allowance.types import Holder, Need, Terms
from greentrain.core.energy import Energy, Totals, Usage
from greentrain.ledger import layout
from greentrain.ledger.lines import encode_line
from greentrain.ledger.records import Header, JobState, Reading, Snapshot
from greentrain.settings.goal import parse_budgets

FEBRUARY = datetime(2027, 2, 1, tzinfo=timezone.utc).timestamp()


def allowance(folder, budget="1000000 J", **terms):
    create(folder, Terms(budget=parse_budgets(budget), **terms))
    return folder


def need(spent=0.0, watts=100.0, least=200.0, to_finish=None):
    return Need(
        spent=Usage(spent),
        per_second=Usage(watts),
        least=Usage(least),
        to_finish=None if to_finish is None else Usage(to_finish),
    )


def account(folder, name, user="ada", project=None, **options):
    holder = Holder(
        id=name,
        run_id=name,
        name=name,
        user=user,
        project=project,
        run_dir=str(folder.parent / name),
    )
    return Account(folder, holder, **options)


def write_side_file(run_dir, name, joules, time, status="running", attempt=1, **more):
    header = Header(
        time=time,
        format=1,
        version="0",
        run_id=run_dir.name,
        name=name,
        run_started=time,
        attempt=attempt,
        attempt_id=name,
        node="node",
        lead=True,
        **more,
    )
    job = JobState(time=time, totals=Totals.priced(Energy(joules), 1.0, 0.0))
    snapshot = Snapshot(
        time=time, header=header, status=status, pid=0, reading=Reading(time=time), job=job
    )
    path = layout.node_file(run_dir, attempt, "node", layout.LATEST_SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_line(snapshot))
