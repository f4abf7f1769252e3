"""The Software Carbon Intensity score (ISO/IEC 21031)."""

from __future__ import annotations

from collections.abc import Iterator

from greentrain.core.formatting import format_carbon, format_number
from greentrain.report.model import Report
from greentrain.report.render.markdown import (
    markdown_document,
    markdown_list,
    markdown_table,
    markdown_text,
)
from greentrain.report.text.figures import describe_sources, energy_text, or_unmeasured

_SCI_NOTES = (
    "SCI = (E x I + M) / R. Offsets and market instruments are excluded.",
    "The boundary is this training run's nodes. A model's whole score also counts data "
    "preparation, other runs and evaluation.",
    "Tokens, samples and FLOPs are gross: steps that were repeated count.",
)


def render(report: Report) -> str:
    energy, emissions = report.energy, report.emissions
    used = energy_text(energy.facility_joules)
    intensity = or_unmeasured(emissions.grams_per_kwh, lambda x: f"{format_number(x, 4)} g/kWh")
    operational = or_unmeasured(emissions.operational_grams, format_carbon)
    embodied = ("not known", "")
    if emissions.embodied_grams is not None:
        embodied = (format_carbon(emissions.embodied_grams), emissions.basis)
    rows = [
        ("E, energy", used, energy.facility_basis, f"at PUE {format_number(energy.pue, 4)}"),
        ("I, intensity", intensity, "estimated", describe_sources(report)),
        ("O = E x I", operational, emissions.basis, ""),
        ("M, embodied", *embodied, emissions.embodied_source),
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
        ("million samples", 0.0 if work.processed_tokens else work.processed_samples / 1e6),
        ("exaFLOP", (work.flops or 0.0) / 1e18),
        ("billion parameters", (work.parameters or 0) / 1e9),
    ):
        if units:
            yield f"SCI per {name}", format_carbon(grams / units), emissions.basis, note
