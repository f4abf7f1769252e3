"""What a reader must know about the record behind a report's figures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from greentrain.carbon.places import country_of
from greentrain.control.types import STOP_REASONS
from greentrain.core.formatting import format_energy, listed, percent, plural
from greentrain.core.io.system_text import without_surrogates
from greentrain.core.servers import usual_server
from greentrain.report.analysis.attempts import AttemptSummary
from greentrain.report.analysis.run import RunAnalysis
from greentrain.report.analysis.work import is_noisy
from greentrain.report.coverage import Coverage, describe_coverage
from greentrain.report.model import Report
from greentrain.settings import Settings

# The caveats and the advice say these, and only while they hold for the way that the run is priced.
_SAID_ELSEWHERE = ("region-code", "intensity-gap", "price-gap", "budget_needed", "stall")
_NODE_STATES = {"missing": "No ledger was found for", "silent": "Records end early for"}


def list_warnings(run: RunAnalysis) -> list[str]:
    """One for each kind of warning, however many nodes and attempts raised it."""
    texts = (
        text if number == run.attempts[-1].number else f"In attempt {number}: {text}"
        for key, (number, text) in run.warnings.items()
        if key.partition(":")[0] not in _SAID_ELSEWHERE
    )
    return list(dict.fromkeys(texts))


def list_caveats(run: RunAnalysis) -> list[str]:
    return [
        *_about_coverage(run.attempts),
        *_about_figures(run.report, max(attempt.unread_gpus for attempt in run.attempts)),
        *_about_source(run.report, run.settings),
        *dict.fromkeys(map(without_surrogates, run.doubts)),
        *_about_nodes(run.attempts, run.report),
        *_about_files(run),
    ]


def _about_coverage(attempts: Sequence[AttemptSummary]) -> Iterator[str]:
    groups: dict[Coverage, list[str]] = {}
    for attempt in attempts:
        if attempt.coverage:
            groups.setdefault(attempt.coverage, []).append(str(attempt.number))
    for coverage, numbers in groups.items():
        when = f"In attempt {listed(numbers)}: " * (len(numbers) < len(attempts))
        yield when + describe_coverage(coverage)


def _about_figures(report: Report, unread: int) -> Iterator[str]:
    energy = report.energy
    if report.simulated:
        yield "The GPUs were simulated. These figures describe a model, not real hardware."
    if (stop := report.stop) and stop.cause in ("allowance", "request"):
        why = stop.reason or STOP_REASONS[stop.cause]
        yield f"The run was stopped before its work was done: {why.rstrip('.')}."
    elif report.status == "interrupted" and report.resume_time is None:
        yield "The run was interrupted. The figures cover it up to its last record."
    if report.status == "running":
        yield "The run is still going. The figures cover it so far."
    if unread:
        yield f"{plural(unread, 'GPU')} could not be read, so the totals are too low."
    if energy.gpu_joules is not None and energy.host_joules is None:
        yield "The hosts' energy was not recorded, so the totals count GPUs only."
    if energy.host_joules is not None and (lacking := _left_out(report)):
        yield lacking
    if energy.filled_joules:
        filled = format_energy(energy.filled_joules)
        yield f"{filled} was filled in for meters that did not answer or were not believed."
    for use in report.emissions.sources:
        if use.filled and energy.facility_joules:
            share = percent(use.facility_joules / energy.facility_joules)
            yield f"The intensity was filled in for {share} of the energy: {use.filled}."
    if any(use.resolution == "world" for use in report.emissions.sources):
        yield "No region was given, so the world's mean intensity is used. Set region for yours."
    if any(use.signal == "marginal" for use in report.emissions.sources):
        yield "The intensity is marginal, so the emissions are not a scope 2 inventory figure."
    if (report.throughput.mfu or 0.0) > 1:
        yield "An MFU over 100% is impossible. Check flops_per_token, the tokens and replicas."
    if is_noisy(report.curve):
        yield "Step times were too noisy to tell what steering saved: lower caps seemed faster."


def _left_out(report: Report) -> str:
    """What a run lacks if it, or an attempt of it, has no figure for the whole node."""
    meters = [meter for meter in report.host_meters if meter.joules is not None]
    whole = sum(meter.seconds for meter in meters if meter.covers == "node")
    longest: dict[str, float] = {}
    for meter in (*meters, *report.devices):
        longest[meter.node] = max(longest.get(meter.node, 0.0), meter.seconds)
    is_carried_whole = report.carried is None or report.carried.whole_node
    if is_carried_whole and whole >= 0.99 * sum(longest.values()):
        return ""
    when = " for part of the run" if whole else ""
    text = (
        "Fans, switch chips, network cards, installed memory and supply losses were not "
        f"recorded{when}, so the totals and their ranges are too low."
    )
    if report.devices and not report.simulated:
        server = usual_server(report.devices[0].name)
        watts = server.host_watts / server.gpus_per_node
        text += f" A whole host usually draws about {watts:.0f} W for each such GPU."
    return text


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


def _about_nodes(attempts: Sequence[AttemptSummary], report: Report) -> Iterator[str]:
    for state, text in _NODE_STATES.items():
        if names := [node.name for node in report.nodes if node.state == state]:
            yield f"{text} {plural(len(names), 'node')} ({listed(names)})."
    if covered := report.energy.covered_joules:
        yield f"{format_energy(covered)} of those nodes is taken from the lead node's record."
    for attempt in attempts:
        if not attempt.has_lead and not _knows_lost_attempts(report):
            yield (
                f"The lead node's ledger of attempt {attempt.number} is missing. Its energy "
                "and the attempt's actions are not counted, so the totals are too low."
            )


def _knows_lost_attempts(report: Report) -> bool:
    return any(share.carried and share.run_id == report.run_id for share in report.shares)


def _about_files(run: RunAnalysis) -> Iterator[str]:
    report = run.report
    if report.carried:
        yield (
            f"{format_energy(report.carried.facility_joules)} of the totals has no ledger here, "
            "and is known from a checkpoint or a later attempt. The lists of devices, nodes and "
            "actions cover only the rest."
        )
    if (absent := run.attempts[-1].number - len(run.attempts)) > 0:
        doubt = "" if _knows_lost_attempts(report) else ", so the totals may be too low"
        yield f"{plural(absent, 'earlier attempt')} left no ledger{doubt}."
    if damaged := sum(attempt.damaged_lines for attempt in run.attempts):
        yield (
            f"Skipped {plural(damaged, 'damaged ledger line')}. Readings are cumulative, so only "
            "energy after a node's last intact one can be missing."
        )
    if names := [f"{path.parent.name}/{path.name}" for path in sorted(run.unreadable_files)]:
        yield without_surrogates(f"Could not read {listed(names)}.")
