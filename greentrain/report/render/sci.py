"""The SCI score (ISO/IEC 21031) and the energy fields of the EU's model documentation form."""

from __future__ import annotations

from collections.abc import Iterator

from greentrain.core.formatting import format_carbon, format_energy, format_large, format_number
from greentrain.core.units import JOULES_PER_KWH
from greentrain.report.model import Report
from greentrain.report.render.markdown import (
    markdown_document,
    markdown_list,
    markdown_table,
    markdown_text,
)
from greentrain.report.text.figures import NOT_MEASURED, describe_sources, or_unmeasured
from greentrain.report.text.methods import energy_method

_DAY_SECONDS = 86400.0
_SCI_NOTES = (
    "SCI = (E x I + M) / R. Offsets and market instruments are excluded.",
    "The boundary is this training run's nodes. A model's whole score also counts data "
    "preparation, other runs and evaluation.",
    "Tokens and FLOPs are gross: steps that were repeated count.",
)


def render_sci(report: Report) -> str:
    energy, emissions = report.energy, report.emissions
    intensity = or_unmeasured(emissions.grams_per_kwh, lambda x: f"{format_number(x, 4)} g/kWh")
    embodied = emissions.embodied_grams
    rows = [
        (
            "E, energy",
            or_unmeasured(energy.facility_joules, format_energy),
            energy.facility_basis,
            f"at PUE {format_number(energy.pue, 4)}",
        ),
        ("I, intensity", intensity, "estimated", describe_sources(report)),
        (
            "O = E x I",
            or_unmeasured(emissions.operational_grams, format_carbon),
            emissions.basis,
            "",
        ),
        (
            "M, embodied",
            "not known" if embodied is None else format_carbon(embodied),
            "" if embodied is None else emissions.basis,
            emissions.embodied_source,
        ),
        *_scores(report),
    ]
    return markdown_document(
        f"## Software Carbon Intensity (ISO/IEC 21031): {markdown_text(report.name)}",
        markdown_table(["Term", ">Value", "Basis", "Note"], rows),
        markdown_list([*_SCI_NOTES, *report.caveats]),
    )


def _scores(report: Report) -> Iterator[tuple[str, str, str, str]]:
    emissions, work = report.emissions, report.throughput
    if emissions.operational_grams is None:
        return
    grams = emissions.operational_grams + (emissions.embodied_grams or 0.0)
    note = "incomplete, as M is missing" if emissions.embodied_grams is None else ""
    for name, units in (
        ("training run", 1.0),
        ("million tokens", work.processed_tokens / 1e6),
        ("exaFLOP", (work.flops or 0.0) / 1e18),
        ("billion parameters", (work.parameters or 0) / 1e9),
    ):
        if units:
            yield f"SCI per {name}", format_carbon(grams / units), emissions.basis, note


def render_eu_form(report: Report) -> str:
    """The fields of the Code of Practice's form that follow from Annex XI, 1(2)(d) and (e)."""
    energy, flops = report.energy, report.throughput.flops
    joules = energy.facility_joules
    megawatt_hours = NOT_MEASURED
    if joules is not None:
        megawatt_hours = (
            f"{_four_figures(joules / JOULES_PER_KWH / 1e3)} MWh ({energy.facility_basis})"
        )
    overhead = (
        f"The sum over all attempts is multiplied by a PUE of {format_number(energy.pue, 4)}."
    )
    rows = [
        (
            "Training time, wall clock",
            f"{_four_figures(report.duration_seconds / _DAY_SECONDS)} days",
        ),
        ("Training time, hardware", f"{_four_figures(report.gpu_hours / 24)} GPU-days"),
        ("Hardware", report.hardware),
        (
            "Computation used for training",
            f"{format_large(flops)} FLOP (estimated)"
            if flops
            else "not known; set flops_per_token",
        ),
        (
            "Method for computation",
            "The model's FLOPs per token times the tokens processed, without recomputation."
            if flops
            else "",
        ),
        ("Energy used for training", megawatt_hours),
        ("Method for energy", " ".join([*energy_method(report), overhead])),
        ("Computation used for inference", "not covered by a training run; benchmark it apart"),
    ]
    return markdown_document(
        f"## Model documentation form, computation and energy: {markdown_text(report.name)}",
        markdown_table(["Field", "Entry"], rows),
        markdown_list(report.caveats),
    )


def _four_figures(value: float) -> str:
    """With trailing zeros, since the form asks for at least two significant figures."""
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}"
