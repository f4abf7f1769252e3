"""The words for each kind of waste: what was found, what it would save, and what to do."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from greentrain.core.formatting import (
    ENERGY_UNITS,
    fitting_unit,
    format_duration,
    listed,
    percent,
    plural,
)
from greentrain.report.analysis.waste.savings import REACHABLE_MFU
from greentrain.report.model import Report, Waste

_SUMMARY_LINES = 3
_FEWER_VISITS = {
    "checkpoint": "Save every {}, or save asynchronously.",
    "eval": "Evaluate every {}, or on fewer samples.",
    "phase": "Run it every {}, or make it shorter.",
}


def worded(report: Report) -> list[Waste]:
    """The report's waste, with its sentences."""
    pairs = ((waste, _words(waste, report)) for waste in report.waste)
    return [replace(waste, finding=found, remedy=remedy) for waste, (found, remedy) in pairs]


def waste_sentence(waste: Waste) -> str:
    return f"{waste.finding} {waste.remedy} That could save {_amount(waste)}."


def waste_label(waste: Waste) -> str:
    labels = {
        "stalls": "Stalls",
        "unused_gpus": "Unused GPUs",
        "repeated": "Steps done again",
        "data": "Waiting for data",
        "start_up": "Start-up",
        "checkpoint": "Checkpoints",
        "eval": "Evaluation",
        "precision": f"{waste.name} in place of bf16",
        "mfu": "Low MFU",
    }
    return labels.get(waste.kind, f"Phase '{waste.name}'")


def summary_lines(wastes: Sequence[Waste]) -> str:
    """To follow the lines that a run prints at its end."""
    lines = [f"\n  advice  {waste_sentence(waste)}" for waste in wastes[:_SUMMARY_LINES]]
    if (more := len(wastes) - _SUMMARY_LINES) > 0:
        lines.append(f"\n  advice  The report has {more} more.")
    return "".join(lines)


def _amount(waste: Waste) -> str:
    share = f"{percent(waste.ratio, 2)} of the run"
    if waste.uncounted_joules:
        part = "all" if waste.uncounted_joules > 0.999 * waste.joules else "partly"
        share = f"{part} outside the run's total"
    unit = fitting_unit(waste.joules / waste.ratio, ENERGY_UNITS)  # that of the run's total
    return f"{unit.format(waste.joules, 2)} ({share}, {waste.basis})"


def _words(waste: Waste, report: Report) -> tuple[str, str]:
    time = format_duration(waste.spent_seconds)
    match waste.kind:
        case "stalls":
            return _stall_words(report, time)
        case "unused_gpus":
            names = listed([name[:12] for name in waste.gpus], 3)
            return (
                f"The job was given {plural(waste.count, 'GPU')} that it never used ({names}).",
                "Ask for fewer, or start a process for each GPU, as torchrun does.",
            )
        case "repeated":
            return (
                f"Doing {plural(waste.count, 'step')} again took {time}.",
                "Write checkpoints twice as often.",
            )
        case "data":
            return (
                f"{'The GPUs' if report.gpus else 'Training'} waited {time} for data.",
                "Raise the DataLoader's num_workers, keep them with persistent_workers=True, or "
                "prepare the data beforehand.",
            )
        case "start_up":
            starts = f" over {waste.count} starts" if waste.count > 1 else ""
            return (
                f"Start-up took {time}{starts}, beyond a usual first step.",
                "Prepare the data in a job without GPUs, load from a local disk, and keep "
                "torch.compile's cache (TORCHINDUCTOR_CACHE_DIR).",
            )
        case "precision":
            return (
                f"The model computes in {waste.name}.",
                "Train in bf16, with torch.autocast or your trainer's setting, and check the loss.",
            )
        case "mfu":
            has_line = any(other.kind == "precision" for other in report.waste)
            bf16 = "bf16, " if waste.name in ("fp32", "tf32") and not has_line else ""
            return (
                f"MFU was {percent(waste.mfu or 0.0, 2)} of the {waste.name} peak during the "
                f"steps, where {percent(REACHABLE_MFU)} is commonly reached.",
                f"Use {bf16}larger micro-batches, torch.compile, fused attention or fewer GPUs.",
            )
    nouns = {"checkpoint": "checkpoint", "eval": "evaluation"}
    what = plural(waste.count, nouns.get(waste.kind, "visit"))
    what += f" to the phase '{waste.name}'" if waste.kind == "phase" else ""
    remedy = "Make it shorter, or move it to a job without GPUs."
    if waste.every_steps:
        remedy = _FEWER_VISITS[waste.kind].format(plural(waste.every_steps, "step"))
    return f"{what} took {time}.", remedy


def _stall_words(report: Report, time: str) -> tuple[str, str]:
    worst, count = max(report.stalls, key=lambda stall: stall.seconds), len(report.stalls)
    found = f"The job stalled for {time}"
    found += f" in {count} stalls, the longest" if count > 1 else ""
    found += f" after step {worst.step:,}" + (f", at {worst.place}." if worst.place else ".")
    remedy = f"Find the cause in the stacks in {worst.stacks}" if worst.stacks else "Find the cause"
    if worst.outcome == "ended":
        remedy += ", and set on_stall='abort' so that a hung job ends early"
    return found, f"{remedy}."
