"""What the run has spent: in this attempt, earlier ones, and runs that a checkpoint came from."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from greentrain.carbon.intensity import Intensity, IntensitySource
from greentrain.carbon.prediction import Forecaster
from greentrain.core.energy import Energy, Scope, Totals, Usage
from greentrain.ledger.attempts import beyond
from greentrain.ledger.records import Header, IntensityChanged, JobState, PriceChanged, Record
from greentrain.settings import Settings


class RunSpending:
    """Owns the run's totals. It prices each new joule at the intensity and price of its time."""

    def __init__(
        self,
        settings: Settings,
        header: Header,
        earlier: JobState | dict[str, Totals],
        intensity: IntensitySource,
        record: Callable[[Record], None],
        before_attempt: Totals,
        warn: Callable[[str, str], None],
    ) -> None:
        """`earlier` is where the agent before left this attempt, or else the totals by run id."""
        self._time, self.attempt_energy = header.time, Energy()
        if isinstance(earlier, JobState):
            self._time, self.attempt_energy = earlier.time, earlier.attempt_energy
            earlier = earlier.spending_by_run(header.run_id)
        self._settings, self._run_id, self._record = settings, header.run_id, record
        self._others = {key: totals for key, totals in earlier.items() if key != header.run_id}
        self._own = earlier.get(header.run_id, Totals())
        self._before_attempt, self._intensities = before_attempt, intensity
        self._intensity: Intensity | None = None
        self._prices = None
        self._is_gap: bool | None = None  # in the price series; None until that is first read
        if settings.price_series:
            from greentrain.carbon.prices import open_prices

            self._prices = open_prices(settings, warn)
        self.grams_per_kwh = self.surcharge_per_joule = 0.0
        self.forecaster = Forecaster(intensity, self._prices)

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

    def charge(self, now: float, attempt_energy: Energy, nodes: int, devices: int) -> None:
        """Price what is new since the last call at the rates in force, then look the rates up."""
        if self._intensity is None:  # the first rates also price the time before this call
            self._update_rates(now, since=self._time)
        seconds = max(0.0, now - self._time)
        new = attempt_energy.minus(self.attempt_energy)
        self._own += replace(
            self._priced(new),
            seconds=seconds,
            node_seconds=seconds * nodes,
            gpu_seconds=seconds * devices,
        )
        self._time += seconds
        self.attempt_energy += new
        self._update_rates(now, since=now)

    def adopt(self, runs: dict[str, Totals]) -> None:
        """Count what a checkpoint knows and the ledger does not."""
        for key, totals in runs.items():
            if key != self._run_id and totals.seconds > self._others.get(key, Totals()).seconds:
                self._others[key] = totals

    def spent(self, unreported: Energy = Energy()) -> Usage:  # noqa: B008 (it is immutable)
        return self._usage(self.totals + self._priced(unreported))

    def of_attempt(self, scope: Scope, unreported: Energy = Energy()) -> Usage:  # noqa: B008
        totals = beyond(self._own, self._before_attempt) + self._priced(unreported)
        return totals.usage(scope, self._settings.price)

    def per_joule(self) -> Usage:
        return self._rate(self._settings.scope, self._one_joule(gpu_share=1.0))

    def per_second(self, nodes: int, devices: int) -> Usage:
        return self.second_at(self._settings.scope, Energy(), nodes, devices)

    def second_at(self, scope: Scope, watts: Energy, nodes: int, devices: int) -> Usage:
        time = Totals(seconds=1.0, node_seconds=nodes, gpu_seconds=devices)
        return self._rate(scope, time + self._priced(watts))

    def rates_in(
        self, scope: Scope, watts: Energy, nodes: int, devices: int
    ) -> tuple[Usage, Usage]:
        """What a joule of the run's own scope, and a second, count for in another scope."""
        if self._settings.scope == "gpu":  # its joules say nothing of the host's
            share, host = 1.0, Energy(host_joules=watts.host_joules)
        else:
            energies = (one for one in (watts, self.attempt_energy) if one.it_joules)
            shares = ((one.gpu_joules or 0.0) / (one.it_joules or 1.0) for one in energies)
            share, host = max(shares, default=1.0), Energy()
        return self._rate(scope, self._one_joule(share)), self.second_at(
            scope, host, nodes, devices
        )

    def _one_joule(self, gpu_share: float) -> Totals:
        energy = Energy(gpu_share, 1 - gpu_share)
        return self._priced(
            energy.times(1 / energy.in_scope(self._settings.scope, self._settings.pue))
        )

    def _rate(self, scope: Scope, totals: Totals) -> Usage:
        usage = totals.usage(scope, self._settings.price)
        return replace(usage, cost=max(0.0, usage.cost))  # no plan counts on being paid to run

    def _update_rates(self, now: float, since: float) -> None:
        if self._prices:
            surcharge, is_gap = self._prices.surcharge(now), self._prices.value_at(now).is_gap
            if (surcharge, is_gap) != (self.surcharge_per_joule, self._is_gap):
                self.surcharge_per_joule, self._is_gap = surcharge, is_gap
                self._record(PriceChanged(time=since, surcharge_per_joule=surcharge, is_gap=is_gap))
        if (intensity := self._intensities.at(now)) != self._intensity:
            self._intensity, self.grams_per_kwh = intensity, intensity.grams_per_kwh
            self._record(IntensityChanged(time=since, intensity=intensity))

    def _priced(self, energy: Energy) -> Totals:
        return Totals.priced(
            energy, self._settings.pue, self.grams_per_kwh, self.surcharge_per_joule
        )

    def _usage(self, totals: Totals) -> Usage:
        return totals.usage(self._settings.scope, self._settings.price)
