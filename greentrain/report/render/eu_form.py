"""The fields on computation and energy of the EU's model documentation form."""

from __future__ import annotations

from greentrain.core.formatting import format_large, format_number
from greentrain.core.units import DAY, JOULES_PER_KWH
from greentrain.report.model import Report
from greentrain.report.render.markdown import (
    markdown_document,
    markdown_list,
    markdown_table,
    markdown_text,
)
from greentrain.report.text.figures import NOT_MEASURED
from greentrain.report.text.methods import boundary_notes, energy_method


def render(report: Report) -> str:
    """The fields of the Code of Practice's form that follow from Annex XI, 1(2)(d) and (e)."""
    energy, flops = report.energy, report.throughput.flops
    megawatt_hours = NOT_MEASURED
    if (joules := energy.facility_joules) is not None:
        megawatt_hours = f"{_four_figures(joules / JOULES_PER_KWH / 1e3)} MWh"
        megawatt_hours += f" ({energy.facility_basis})"
    computation, method = "not known; set flops_per_token", ""
    if flops:
        computation = f"{format_large(flops)} FLOP (estimated)"
        method = "The model's FLOPs per token times the tokens processed, without recomputation."
    pue = f"The sum over all attempts is multiplied by a PUE of {format_number(energy.pue, 4)}."
    rows = [
        ("Training time, wall clock", f"{_four_figures(report.duration_seconds / DAY)} days"),
        ("Training time, hardware", f"{_four_figures(report.gpu_hours / 24)} GPU-days"),
        ("Hardware", report.hardware),
        ("Computation used for training", computation),
        ("Method for computation", method),
        ("Energy used for training", megawatt_hours),
        ("Method for energy", " ".join([*energy_method(report), *boundary_notes(report), pue])),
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
