"""Two-day jobs under a deadline, in simulation on measured data.

    python benchmarks/clean_hours.py SWEEPS.csv GRID.csv [GRID.csv ...]

The sweep is Perseus's (SOSP 2024) BERT pipeline on four A100s. The grids are exports of Electricity
Maps and NESO. The controller sees their past and any forecast column. Exits with 1 if a deadline is
missed, or if less than half of the gap to hindsight is recovered on a grid that has one.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from greentrain.carbon.intensity_files import read_series
from greentrain.carbon.series import IntensitySeries
from greentrain.control.cost import Cost
from greentrain.control.policies.clean_hours.pauses import PauseSearch
from greentrain.control.policies.clean_hours.schedule import Slot, best_schedule, speeds_of
from greentrain.core.sweeps import Sweep
from greentrain.core.units import DAY, HOUR, JOULES_PER_KWH
from greentrain.settings import Settings
from greentrain.simulation.hindsight import grams_per_joule, measured_points, true_slots
from greentrain.simulation.machine import step_cost
from greentrain.simulation.run import simulate
from greentrain.simulation.scenario import Scenario
from greentrain.simulation.sweep import pick_sweep, read_sweeps

JOB_SECONDS = 2 * DAY
STEP_NOISE = 0.01  # of one real step
SLACKS = (0.1, 0.5)
PLAIN = Settings()
WORTH_RECOVERING = 0.01  # of the emissions: a smaller gap is shown, but not judged
COLUMNS = ("constant", "ours", "hindsight", "ours, pausing", "hindsight, pausing", "threshold")
SHARES = ("recovered", "pausing", "pausing, if hindsight pays for restarts too")


def constant(step: Cost, steps: int, slots: list[Slot]) -> float:
    """Grams at one setting from start to end."""
    grams, left = 0.0, step.seconds * steps
    for slot in slots:
        grams += min(left, slot.seconds) * step.watts * slot.rate
        left = max(0.0, left - slot.seconds)
    return grams


def threshold(step: Cost, steps: int, slots: list[Slot], limit: float) -> float:
    """Uncapped, and paused above `limit` while the deadline allows. Restarts cost as ours do."""
    left, restart = step.seconds * steps, PLAIN.restart_time
    slack, grams, paused = sum(slot.seconds for slot in slots) - left, 0.0, False
    for slot in slots:
        due = 0.0 if paused else restart
        paused = left > 0 and slot.rate > limit and slack >= slot.seconds + due
        if paused:
            slack, left = slack - slot.seconds - due, left + due
        else:
            grams += min(left, slot.seconds) * step.watts * slot.rate
            left = max(0.0, left - slot.seconds)
    return grams


def one_case(
    sweep: Sweep, grid: IntensitySeries, start: float, slack: float, seed: int, noise: float
) -> dict:
    points = measured_points(sweep, 0, PLAIN)
    top, allowed = points[-1].step, JOB_SECONDS * (1 + slack)
    steps, slots = (
        round(JOB_SECONDS / top.seconds),
        true_slots(grams_per_joule(grid), start, allowed),
    )
    caps = range(int(sweep.points[0].cap_watts), int(sweep.points[-1].cap_watts) + 1)
    costs = [step_cost(sweep, cap, 0, PLAIN) for cap in caps]
    week = sorted(point.value for point in grid.points if start - 7 * DAY <= point.time <= start)
    case = {
        "uncontrolled": constant(top, steps, slots),
        "constant": min(constant(c, steps, slots) for c in costs if c.seconds * steps <= allowed),
        "threshold": threshold(
            top, steps, slots, week[int(len(week) / (1 + slack))] / JOULES_PER_KWH
        ),
        "restarting": PauseSearch(speeds_of(points), steps, PLAIN.restart_time).best(slots).price,
        "late": 0,
    }
    for pause, name in ((False, ""), (True, ", pausing")):
        settings = Settings.parse({"total_steps": steps, "deadline": f"{allowed}s", "pause": pause})
        ours = simulate(
            Scenario(sweep=sweep, steps=steps, seed=seed, start=start, noise=noise), settings, grid
        )
        case["ours" + name] = ours.spent.grams
        case["hindsight" + name] = best_schedule(speeds_of(points, pause), slots, steps).price
        case["late"] += ours.seconds > allowed or ours.steps < steps
    return case | {"pauses": sum(action.kind == "pause" for action in ours.actions)}


def report(name: str, slack: float, cases: list[dict]) -> bool:
    total = {key: sum(case[key] for case in cases) for key in cases[0]}
    gaps = [total["constant"] - total["hindsight" + mode] for mode in ("", ", pausing")]
    won = [total["constant"] - total["ours" + mode] for mode in ("", ", pausing")]
    cells = [f"{1 - total[key] / total['uncontrolled']:.1%}" for key in COLUMNS]
    cells += [f"{ours / gap:.0%}" for ours, gap in zip(won, gaps, strict=True)]
    cells.append(f"{won[1] / (total['constant'] - total['restarting']):.0%}")
    cells += [f"{total['pauses'] / len(cases):.1f}", str(total["late"])]
    print(f"| {name} | {slack:.0%} | {' | '.join(cells)} |", flush=True)
    return not total["late"] and all(
        ours >= gap / 2 or gap < WORTH_RECOVERING * total["uncontrolled"]
        for ours, gap in zip(won, gaps, strict=True)
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sweeps", type=Path)
    parser.add_argument("grids", type=Path, nargs="+")
    parser.add_argument("--starts", type=int, default=24, help="start times on each grid")
    parser.add_argument("--coarser", type=int, default=4, help="steps simulated as one")
    parser.add_argument("--slack", type=float, nargs="+", default=SLACKS, help="such as 0.1")
    parser.add_argument(
        "--exact-forecast",
        action="store_true",
        help="give the next two days' true values as a forecast, to show what forecasting costs",
    )
    options = parser.parse_args()
    sweep = pick_sweep(read_sweeps(options.sweeps), "a100-pipeline", "bert-huge-uncased")
    longer = (one._replace(step_seconds=one.step_seconds * options.coarser) for one in sweep.points)
    sweep = replace(sweep, points=tuple(longer))
    print("Simulation on measured data. CO2e saved against no control; share of the gap recovered.")
    print(f"| {' | '.join(('grid', 'slack', *COLUMNS, *SHARES, 'pauses', 'late'))} |")
    met, noise = True, STEP_NOISE / options.coarser**0.5
    for path in options.grids:
        grid = read_series(path)
        if options.exact_forecast:
            exact = (point._replace(forecast=point.value) for point in grid.points)
            grid = IntensitySeries(exact, grid.kind)
        first, days = grid.start + 14 * DAY, (grid.end - grid.start) / DAY - 19
        starts = [
            first + int(days * index / options.starts) * DAY + 7 * index % 24 * HOUR
            for index in range(options.starts)
        ]
        for slack in options.slack:
            cases = [
                one_case(sweep, grid, start, slack, seed, noise)
                for seed, start in enumerate(starts)
            ]
            met &= report(path.name.partition("_")[0], slack, cases)
    return not met


if __name__ == "__main__":
    sys.exit(main())
