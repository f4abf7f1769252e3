"""How much of each budget was spent, and whether it was kept."""

from __future__ import annotations

from greentrain.core.energy import Totals
from greentrain.core.units import Amount
from greentrain.ledger.records import JobState
from greentrain.report.analysis.meters import UNMEASURED, derived_basis
from greentrain.report.model import BudgetUse, EnergyUse
from greentrain.settings import Settings


def budget_uses(
    settings: Settings, own: Totals, carried: Totals, energy: EnergyUse, job: JobState | None
) -> list[BudgetUse]:
    spent = (own + carried).usage(settings.scope, settings.price)
    earlier = carried.usage(settings.scope, settings.price)
    forecast = job.forecast if job else None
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
