"""What the run has spent: in this attempt, earlier ones, and runs that a checkpoint came from."""

from __future__ import annotations

from msgspec.structs import replace

from greentrain.core.energy import Energy, Totals, Usage
from greentrain.settings import Settings


class RunSpending:
    def __init__(
        self, settings: Settings, run_id: str, runs: dict[str, Totals], time: float, energy: Energy
    ) -> None:
        """`runs` holds all that was spent up to `time`, of which `energy` in this attempt."""
        self.attempt_energy = energy
        self.grams_per_kwh = 0.0
        self.surcharge_per_joule = 0.0
        self._settings = settings
        self._run_id = run_id
        self._others = {key: totals for key, totals in runs.items() if key != run_id}
        self._own = runs.get(run_id, Totals())
        self.time = time

    @property
    def carried(self) -> Totals | None:
        return sum(self._others.values(), Totals()) if self._others else None

    @property
    def totals(self) -> Totals:
        return sum(self._others.values(), self._own)

    @property
    def runs(self) -> dict[str, Totals]:
        """Spending by run id, if more than this run's is counted."""
        return {**self._others, self._run_id: self._own} if self._others else {}

    def charge(self, time: float, attempt_energy: Energy, nodes: int, devices: int) -> None:
        """Price what is new since the last call at the intensity in force."""
        seconds = max(0.0, time - self.time)
        new = attempt_energy.minus(self.attempt_energy)
        self._own += replace(
            self._priced(new),
            seconds=seconds,
            node_seconds=seconds * nodes,
            gpu_seconds=seconds * devices,
        )
        self.time += seconds
        self.attempt_energy += new

    def adopt(self, runs: dict[str, Totals]) -> None:
        """Count what a checkpoint knows and the ledger does not."""
        for key, totals in runs.items():
            if key != self._run_id and totals.seconds > self._others.get(key, Totals()).seconds:
                self._others[key] = totals

    def spent(self, unreported: Energy = Energy()) -> Usage:  # noqa: B008 (it is immutable)
        return self._usage(self.totals + self._priced(unreported))

    def per_joule(self) -> Usage:
        in_scope = Energy(gpu_joules=1.0).in_scope(self._settings.scope, self._settings.pue)
        usage = self._usage(self._priced(Energy(gpu_joules=1 / in_scope)))
        return replace(usage, cost=max(0.0, usage.cost))  # no plan counts on being paid to run

    def per_second(self, nodes: int, devices: int) -> Usage:
        return self._usage(Totals(seconds=1.0, node_seconds=nodes, gpu_seconds=devices))

    def _priced(self, energy: Energy) -> Totals:
        return Totals.priced(
            energy, self._settings.pue, self.grams_per_kwh, self.surcharge_per_joule
        )

    def _usage(self, totals: Totals) -> Usage:
        return totals.usage(self._settings.scope, self._settings.price)
