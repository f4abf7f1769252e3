"""Whether each budget was kept, and what a reader must know about the record behind that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from greentrain.carbon.places import country_of
from greentrain.core.energy import Totals
from greentrain.core.formatting import format_duration, format_energy, listed, percent, plural, utc
from greentrain.core.units import Amount
from greentrain.ledger.reader import RunLedger
from greentrain.ledger.records import Note
from greentrain.report.analysis.curves import AttemptTrack
from greentrain.report.analysis.meters import UNMEASURED, derived_basis, unread_gpus
from greentrain.report.analysis.work import is_noisy
from greentrain.report.coverage import Coverage, describe_coverage
from greentrain.report.model import BudgetUse, EnergyUse, Report
from greentrain.report.text.methods import left_out
from greentrain.settings import Settings

# The caveats and the advice say these, and only while they hold for the way that the run is priced.
_SAID_ELSEWHERE = ("region-code", "intensity-gap")
_OUTCOMES = {
    "completed": ("Completed", " "),
    "budget_exhausted": ("Stopped for the budget", " after "),
    "interrupted": ("Interrupted", " after "),
    "running": ("Still running", ", at "),
}


def budget_uses(
    settings: Settings, own: Totals, carried: Totals, energy: EnergyUse, last: AttemptTrack
) -> list[BudgetUse]:
    spent = (own + carried).usage(settings.scope, settings.price)
    earlier = carried.usage(settings.scope, settings.price)
    forecast = last.job.forecast if last.job else None
    uses = []
    for budget in settings.budget:
        value, basis = getattr(spent, budget.dimension), _basis(budget, settings, energy)
        is_within = value <= budget.value * (1 + 1e-12)
        uses.append(
            BudgetUse(
                budget=budget,
                spent=value,
                carried=getattr(earlier, budget.dimension),
                used_ratio=value / budget.value,
                kept=None if is_within and UNMEASURED in basis else is_within,
                basis=basis,
                forecast=forecast.spent.get(budget.dimension) if forecast else None,
            )
        )
    return uses


def _basis(budget: Amount, settings: Settings, energy: EnergyUse) -> str:
    if not budget.counts_energy(settings.price):
        return "measured"
    basis: str = getattr(energy, f"{settings.scope}_basis")
    return derived_basis(basis) if budget.dimension == "grams" else basis


def verdict_of(report: Report) -> str:
    """Two sentences: the budget, then the work and its deadline."""
    status, budgets, work = report.status, report.budgets, _work_done(report)
    if not budgets:
        return f"No budget was set. {work}"
    tightest = max(budgets, key=lambda use: use.used_ratio)
    if tightest.kept is not False and (bases := {u.basis for u in budgets if u.kept is None}):
        why = "the energy that it counts" if bases == {UNMEASURED} else "a GPU"
        return f"Budget not checked: {why} was not measured. {work}"
    opening = "Budget kept" if status in ("completed", "budget_exhausted") else "Within budget"
    amount = f"{tightest.budget.format(tightest.spent)} of {tightest.budget}"
    share = percent(tightest.used_ratio)
    return f"{opening if tightest.kept else 'Budget exceeded'}: {amount} ({share}). {work}"


def _work_done(report: Report) -> str:
    text, link = _OUTCOMES[report.status]
    if report.resume_time is not None:
        text = f"Paused until {utc(report.resume_time):%Y-%m-%d %H:%M} UTC"
    steps, total = report.steps, report.total_steps
    if report.steps_counted:
        text += link + (f"{steps:,} of {plural(total, 'step')}" if total else plural(steps, "step"))
    if report.deadline_time is not None:
        late = report.end_time - report.deadline_time
        text += f", {format_duration(abs(late))} {'past' if late > 0 else 'before'} the deadline"
    return f"{text}."


def list_warnings(tracks: Sequence[AttemptTrack]) -> list[str]:
    """One for each kind of warning, however many nodes and attempts raised it."""
    texts: dict[str, str] = {}
    for track in tracks:
        when = "" if track is tracks[-1] else f"In attempt {track.attempt.number}: "
        for node in track.attempt.nodes:
            texts |= {note.key: when + note.text for note in node.of_type(Note) if note.warning}
    return list(dict.fromkeys(text for key, text in texts.items() if key not in _SAID_ELSEWHERE))


def list_caveats(
    run: RunLedger, tracks: Sequence[AttemptTrack], report: Report, settings: Settings
) -> list[str]:
    return [
        *_about_coverage(tracks),
        *_about_figures(report, max(map(unread_gpus, tracks))),
        *_about_source(report, settings),
        *_about_nodes(tracks, report),
        *_about_files(run, tracks, report),
    ]


def _about_coverage(tracks: Sequence[AttemptTrack]) -> Iterator[str]:
    attempts: dict[Coverage, list[str]] = {}
    for track in tracks:
        if track.coverage:
            attempts.setdefault(track.coverage, []).append(str(track.attempt.number))
    for coverage, numbers in attempts.items():
        when = f"In attempt {listed(numbers)}: " * (len(numbers) < len(tracks))
        yield when + describe_coverage(coverage)


def _about_figures(report: Report, unread: int) -> Iterator[str]:
    energy = report.energy
    if report.simulated:
        yield "The GPUs were simulated. These figures describe a model, not real hardware."
    if report.status == "interrupted" and report.resume_time is None:
        yield "The run was interrupted. The figures cover it up to its last record."
    if report.status == "running":
        yield "The run is still going. The figures cover it so far."
    if unread:
        yield f"{plural(unread, 'GPU')} could not be read, so the totals are too low."
    if energy.gpu_joules is not None and energy.host_joules is None:
        yield "The hosts' energy was not recorded, so the totals count GPUs only."
    if energy.host_joules is not None and (lacking := left_out(report)):
        yield lacking
    if energy.filled_joules:
        filled = format_energy(energy.filled_joules)
        yield f"{filled} was filled in for meters that did not answer or were not believed."
    for use in report.emissions.sources:
        if use.filled and energy.facility_joules:
            share = percent(use.facility_joules / energy.facility_joules)
            yield f"The intensity was filled in for {share} of the energy: {use.filled}."
    if any(use.resolution == "world" for use in report.emissions.sources):
        yield "No region was given, so the world's mean intensity is used."
    if any(use.signal == "marginal" for use in report.emissions.sources):
        yield "The intensity is marginal, so the emissions are not a scope 2 inventory figure."
    if (report.throughput.mfu or 0.0) > 1:
        yield "An MFU over 100% is impossible. Check flops_per_token, the tokens and replicas."
    if is_noisy(report.curve):
        yield "Step times were too noisy to tell what steering saved: lower caps seemed faster."


def _about_source(report: Report, settings: Settings) -> Iterator[str]:
    """Where the intensity may not be the one that the user had in mind."""
    use, region, basis = report.emissions.sources[0], settings.region, settings.intensity_basis
    if basis and use.basis not in (basis, "unknown"):
        yield f"The source has no {basis} intensity, so its {use.basis} value is used."
    if region and use.place and len({country_of(region), country_of(use.place)} - {""}) > 1:
        yield f"The intensity is that of {use.place}, but the region is {region}."
    if report.repriced:
        judged = " The budget is judged as the run was priced at the time." * bool(report.budgets)
        yield f"Priced again with another {listed(report.repriced)}.{judged}"


def _about_nodes(tracks: Sequence[AttemptTrack], report: Report) -> Iterator[str]:
    for state, text in (
        ("missing", "No ledger was found for"),
        ("silent", "Records end early for"),
    ):
        if names := [node.name for node in report.nodes if node.state == state]:
            yield f"{text} {plural(len(names), 'node')} ({listed(names)})."
    if covered := report.energy.covered_joules:
        yield f"{format_energy(covered)} of those nodes is taken from the lead node's record."
    for track in tracks:
        if track.attempt.lead is None and not _knows_lost_attempts(report):
            yield (
                f"The lead node's ledger of attempt {track.attempt.number} is missing. Its energy "
                "and the attempt's actions are not counted, so the totals are too low."
            )


def _knows_lost_attempts(report: Report) -> bool:
    return any(share.carried and share.run_id == report.run_id for share in report.shares)


def _about_files(run: RunLedger, tracks: Sequence[AttemptTrack], report: Report) -> Iterator[str]:
    numbers = {track.attempt.number for track in tracks}
    if report.carried:
        yield (
            f"{format_energy(report.carried.facility_joules)} of the totals has no ledger here, "
            "and is known from a checkpoint or a later attempt. The lists of devices, nodes and "
            "actions cover only the rest."
        )
    if len(numbers) < max(numbers):
        absent = max(numbers) - len(numbers)
        doubt = "" if _knows_lost_attempts(report) else ", so the totals may be too low"
        yield f"{plural(absent, 'earlier attempt')} left no ledger{doubt}."
    if damaged := sum(node.damaged_lines for track in tracks for node in track.attempt.nodes):
        yield (
            f"Skipped {plural(damaged, 'damaged ledger line')}. Readings are cumulative, so only "
            "energy after a node's last intact one can be missing."
        )
    if names := [f"{path.parent.name}/{path.name}" for path in run.unreadable_files]:
        yield f"Could not read {listed(names)}."
