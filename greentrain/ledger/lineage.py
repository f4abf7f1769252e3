"""A run's lineage: the attempts that led to it, wherever they were recorded.

Each attempt has an identity of its own. However often it is met, in ledgers, in copies of them
and in checkpoints, it counts once, by its longest record.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path

from msgspec.structs import astuple

from greentrain.core.energy import Totals, own_joules
from greentrain.core.io.atomic import write_atomically
from greentrain.core.io.system_text import without_surrogates
from greentrain.ledger import layout
from greentrain.ledger.attempts import History, attempt_history, beyond
from greentrain.ledger.lines import DamagedLine, decode_line, encode_line
from greentrain.ledger.reader import read_node
from greentrain.ledger.records import Lineage, MeterKind, Restored, Snapshot, Spending

_SAME_SECONDS = 1e-3


def merged(*records: Iterable[Spending]) -> tuple[Spending, ...]:
    """Every attempt once, oldest first."""
    best: dict[str, Spending] = {}
    for item in chain(*records):
        if item.id not in best or item.totals.seconds > best[item.id].totals.seconds:
            best[item.id] = item
    # Keep a run's sum only if it covers more time than the attempts that are known one by one.
    for whole in [item for item in best.values() if item.is_sum]:
        parts = [item for item in best.values() if item.run_id == whole.run_id and not item.is_sum]
        known = sum(item.totals.seconds for item in parts)
        is_needed = not parts or known + _SAME_SECONDS < whole.totals.seconds
        for item in parts if is_needed else [whole]:
            del best[item.id]
    return tuple(sorted(best.values(), key=lambda item: item.start))


def sums_of(runs: Mapping[str, Totals]) -> list[Spending]:
    """For a record that gives only each run's totals, as those of the first release do."""
    return [Spending(id=key, run_id=key, totals=totals) for key, totals in runs.items()]


def by_run(attempts: Iterable[Spending]) -> dict[str, Totals]:
    runs: dict[str, Totals] = {}
    for item in attempts:
        runs[item.run_id] = runs.get(item.run_id, Totals()) + item.totals
    return runs


def copy_key(run_id: str) -> str:
    """In a job's totals by run: the attempts that were made in another copy of the folder."""
    return f"{run_id}+"


def other_runs(runs: Mapping[str, Totals], run_id: str) -> dict[str, Totals]:
    return {key: totals for key, totals in runs.items() if key not in (run_id, copy_key(run_id))}


def meter_kinds(snapshot: Snapshot) -> tuple[MeterKind, ...]:
    kinds: dict[MeterKind, list[float]] = {}
    own = own_joules(snapshot.meters, [state.joules for state in snapshot.states])
    for meter, state, joules in zip(snapshot.meters, snapshot.states, own, strict=False):
        method = "unmeasured" if joules is None else state.method
        kind = MeterKind(meter.covers, method, meter.name, meter.source)
        parts = (joules or 0.0, state.filled_joules, state.uncertainty_joules)
        pairs = zip(kinds.get(kind, [0.0] * 5), (*parts, meter.share, meter.devices), strict=True)
        kinds[kind] = [a + b for a, b in pairs]
    return tuple(MeterKind(*astuple(kind)[:4], *sums) for kind, sums in kinds.items())


def processed_count(done_steps: int, first: tuple[int, float], last: tuple[int, float]) -> float:
    """At the rate between two points of progress, each a step and the count up to it."""
    steps, count = last[0] - first[0], last[1] - first[1]
    return max(0.0, count * done_steps / steps) if steps > 0 else 0.0


def write_earlier(run_dir: Path, attempt: int, earlier: Lineage) -> None:
    write_atomically(layout.earlier_file(run_dir, attempt), encode_line(earlier))


def read_earlier(run_dir: Path, attempt: int) -> Lineage | None:
    """What came before `attempt`, if that is on record beside it."""
    try:
        record = decode_line(layout.earlier_file(run_dir, attempt).read_bytes())
    except (OSError, DamagedLine):
        return None
    return record if isinstance(record, Lineage) else None


def read_lineage(run_dir: Path) -> Lineage:
    """Every attempt that the folder knows of. Usually the last one has the others on record."""
    found: list[tuple[History, Lineage | None]] = []
    for number in reversed(layout.attempt_numbers(run_dir)):
        if history := attempt_history(run_dir, number):
            found.append((history, stored := read_earlier(run_dir, number)))
            if stored:
                break
    lineage = Lineage(time=0.0)
    for history, stored in reversed(found):
        lineage = _with_attempt(run_dir, stored or lineage, history)
    return lineage


def _with_attempt(run_dir: Path, earlier: Lineage, history: History) -> Lineage:
    header = history.header
    path = layout.node_file(run_dir, header.attempt, header.node, layout.LEDGER_SUFFIX)
    lead = read_node(path, max_readings=1)
    done = sum(reading.executed_steps for reading in (*lead.turns, lead.last)) if lead else 0
    began = lead.header if lead else header
    step, tokens, samples = began.first_step, began.first_tokens, began.first_samples
    if lead and (restores := lead.of_type(Restored)):
        step, tokens, samples = restores[-1].step, restores[-1].tokens, restores[-1].samples
    others = sums_of(other_runs(history.runs, header.run_id))
    own = history.runs[header.run_id]
    attempt = Spending(
        id=header.identity,
        run_id=header.run_id,
        totals=beyond(own, earlier.recorded),
        start=header.time,
        steps=history.steps,
        tokens=history.tokens,
        done_steps=done,
        done_tokens=processed_count(done, (step, tokens), (history.steps, history.tokens)),
        samples=history.samples,
        done_samples=processed_count(done, (step, samples), (history.steps, history.samples)),
        meters=meter_kinds(history.lead) if history.lead else (),
        folder=without_surrogates(str(run_dir.absolute())),
    )
    job = lead.job if lead else None
    is_spent = history.status == "budget_exhausted" and not (job and job.stop == "allowance")
    # A change to a setting of the command's script waits for that script's turn.
    waiting = (one for one in earlier.changes if header.wrapper and one.name not in header.settings)
    changes = {one.name: one for one in (*waiting, *(job.changes if job else ()))}
    opening = lead.opening if lead else None
    return Lineage(
        time=header.time,
        attempts=(*merged(earlier.attempts, others), attempt),
        recorded=own,
        # `greentrain run` knows nothing of the settings of a Monitor that has yet to start.
        settings=(header.settings, *(earlier.settings[-1:] if header.wrapper else ())),
        command_settings=opening.settings if opening and opening.wrapper else {},
        spent_under=header.settings if is_spent else None if done else earlier.spent_under,
        changes=tuple(changes.values()),
    )
