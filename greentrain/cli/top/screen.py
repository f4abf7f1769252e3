"""The screen of `greentrain top`. Names and reasons are always Text, never markup."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, repeat

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from greentrain.agent.status_lines import describe
from greentrain.cli.top.charts import ProgressBar, Sparkline
from greentrain.cli.top.gpu_table import gpu_rows, gpu_table
from greentrain.cli.top.live_run import LiveRun
from greentrain.core.formatting import (
    format_carbon,
    format_duration,
    format_energy,
    format_large,
    format_lever,
    format_loss,
    format_number,
    format_power,
    percent,
    plural,
    printable,
)
from greentrain.core.units import Amount
from greentrain.ledger.records import JobState, Status
from greentrain.report.text.figures import tags_text
from greentrain_exporters.metrics.run_values import (
    mfu_ratio,
    progress_ratio,
    sample_joules,
    token_joules,
)

STATUS_STYLES = {"running": "green", "completed": "blue", "budget_exhausted": "yellow"}
_STOP_WORDS: dict[str | None, str] = {"allowance": "allowance spent", "request": "stopped"}
_LATE_SECONDS = 10.0
_ACTIONS_SHOWN = 4
_WARNINGS_SHOWN = 2
_GPUS_WITHOUT_A_SCREEN = 32
Row = tuple[str, RenderableType, str]
Pick = Callable[[JobState], float | None]


def screen(run: LiveRun, width: int, height: int | None = None) -> RenderableType:
    """The GPU table takes the lines that the rest leaves. With no `height`, nothing is cut off."""
    top = [*_heading(run), Text()]
    figures = [*_budgets(run), *_allowances(run), *_work(run), *_trends(run)]
    below = [Text(), *_totals(run), Text()]
    events = list(_events(run, cut=height is not None))
    room = _GPUS_WITHOUT_A_SCREEN
    if height is not None:
        room = height - len(top) - len(figures) - len(below) - len(events) - 1
    return Group(*top, figure_grid(figures, width), *below, *_gpus(run, width, room), *events)


def line(text: str, style: str = "", cut: bool = True) -> Text:
    return Text(printable(text), style, no_wrap=cut, overflow="ellipsis" if cut else "fold")


def status_word(status: Status, job: JobState) -> str:
    if job.stall and (job.stall.aborted or status == "running"):
        return "aborted" if job.stall.aborted else "stalled"
    return _STOP_WORDS.get(job.stop, status.replace("_", " "))


def allowance_row(budget: Amount, spent: float, reserved: float) -> Row:
    """What live runs hold is shaded."""
    used = spent / budget.value
    style = "red" if used >= 1 else "yellow" if spent + reserved > 0.9 * budget.value else "green"
    held = f", {budget.format(reserved)} held" if reserved else ""
    text = f"{percent(used)}: {budget.format(spent)} of {budget}{held}"
    return "Allowance", ProgressBar(used, style, used + reserved / budget.value), text


def _heading(run: LiveRun) -> Iterator[Text]:
    header, job, status = run.lead.header, run.job, run.status
    title = line(header.name, "bold")
    title.append(printable(f" ({header.project})  " if header.project else "  "), "not bold")
    title.append(status_word(status, job), "red" if job.stall else STATUS_STYLES.get(status, "red"))
    if status == "running" and run.lead.phase:
        title.append(printable(f", in {run.lead.phase}"), "not bold")
    if status != "running" or run.age_seconds > _LATE_SECONDS:
        ago = f"  last heard {format_duration(round(run.age_seconds))} ago"
        title.append(ago, "yellow" if status == "running" else "dim not bold")
    yield title
    parts = [f"{plural(job.devices, 'GPU')} on {plural(job.nodes, 'node')}"]
    parts += [f"{len(job.silent_nodes)} silent"] if job.silent_nodes else []
    parts += [f"attempt {header.attempt}", format_duration(round(job.totals.seconds))]
    parts += [job.precision] if job.precision else []
    parts += filter(None, [f"run {header.run_id}", header.user, tags_text(header.tags)])
    yield line(", ".join(parts), "dim")
    if stall := job.stall:
        lasted = format_duration(round(job.time - stall.start))
        parts = [f"No step for {lasted} since step {stall.step:,}"]
        parts += [f"behind: rank {stall.ranks_behind}"] if stall.ranks_behind else []
        yield line("; ".join(parts), "red")
        if stall.stacks:
            yield line(stall.place, "red")
            yield line(f"Stacks: {run.run_dir / stall.stacks}", "dim")


def figure_grid(rows: list[Row], width: int) -> Table:
    grid = Table.grid(padding=(0, 1), expand=True)
    text_width = min(52, width * 9 // 16)
    grid.add_column(style="bold", width=9, no_wrap=True)
    grid.add_column(ratio=1, no_wrap=True)
    grid.add_column(width=text_width, no_wrap=True)
    for name, chart, text in rows:
        grid.add_row(name, chart, Text(text))
    return grid


def _budgets(run: LiveRun) -> Iterator[Row]:
    forecast = run.job.forecast if run.status != "completed" else None
    for state in run.job.budgets:
        budget = state.budget
        expected = forecast.spent.get(budget.dimension) if forecast else None
        used, ahead = state.spent / budget.value, expected.mid / budget.value if expected else None
        style = "red" if used > 1 else "yellow" if (ahead or 0) > 1 else "green"
        is_blind = "unmeasured" in run.job.methods and budget.counts_energy(run.settings.price)
        if is_blind and used <= 1:
            yield "Budget", Text("not checked", "yellow"), "a GPU is not measured"
            continue
        text = f"{percent(used)}: {budget.format(state.spent)} of {budget}"
        yield "Budget", ProgressBar(used, style, ahead), text
        if expected and ahead:
            low, high = (f"{value / budget.value:.0%}" for value in (expected.low, expected.high))
            outlook = Text("fits" if ahead <= 1 else "does not fit", style)
            yield "Forecast", outlook, f"{percent(ahead)} for all the work ({low} to {high})"
    if forecast and not run.job.budgets and (expected := forecast.spent.get("joules")):
        text = f"{format_energy(expected.mid)} for all the work"
        yield "Forecast", Text("no budget", "dim"), text


def _allowances(run: LiveRun) -> Iterator[Row]:
    """As the run last saw it."""
    if allowance := run.job.allowance:
        held = chain(allowance.reserved, repeat(0.0))
        for state, reserved in zip(allowance.budgets, held, strict=False):
            yield allowance_row(state.budget, state.spent, reserved)
        if not allowance.in_sight:
            yield "", Text("out of reach", "yellow"), "the run stops at the end of its slice"


def _work(run: LiveRun) -> Iterator[Row]:
    job, settings = run.job, run.settings
    text = f"step {job.steps:,}"
    if settings.total_steps:
        text += f" of {settings.total_steps:,}"
    elif settings.total_tokens:
        text = f"{format_large(job.tokens)} of {format_large(settings.total_tokens)} tokens"
    if job.forecast and run.status == "running":
        text += f", {format_duration(round(max(0, job.forecast.end_time.mid - job.time)))} to go"
    ratio = progress_ratio(job, settings)
    if ratio is None:
        yield "Work", Text("no total given", "dim"), text
    else:
        yield "Work", ProgressBar(ratio, "blue"), f"{percent(ratio)}: {text}"


def _trends(run: LiveRun) -> Iterator[Row]:
    def trend(name: str, pick: Pick, show: Callable[[float], str]) -> Iterator[Row]:
        points = [(job.time, value) for job in run.history if (value := pick(job)) is not None]
        if points:
            tense = "" if run.status == "running" and pick(run.job) is not None else "was "
            yield name, Sparkline(points), tense + show(points[-1][1])

    yield from trend("Power", lambda job: job.it_watts, lambda w: f"{format_power(w)} with hosts")
    if lever := next((job.lever for job in reversed(run.history) if job.lever), None):
        shown = partial(format_lever, lever.kind)
        yield from trend(
            "Cap" if lever.kind == "power_cap" else "Clock",
            lambda job: job.level,
            lambda level: f"{shown(level * lever.found)} a GPU, of {shown(lever.found)} found",
        )
    if run.job.tokens:
        mfu = mfu_ratio(run.lead, run.job, run.settings)
        unit = f" tokens/s, MFU {percent(mfu)}" if mfu else " tokens/s"
        yield from trend(
            "Speed", lambda job: job.tokens_per_second, lambda v: format_large(v) + unit
        )
        yield from trend("Per token", token_joules, lambda joules: f"{format_number(joules)} J")
    elif run.job.samples:
        yield from trend(
            "Speed", lambda job: job.samples_per_second, lambda v: f"{format_large(v)} samples/s"
        )
        yield from trend("J/sample", sample_joules, lambda joules: f"{format_number(joules)} J")
    else:
        yield from trend("Step time", lambda job: job.step_seconds, format_duration)
        yield from trend("Per step", lambda job: job.step_joules, format_energy)
    held_out = "" if (last := run.job.eval_loss) is None else f"; held out {format_loss(last)}"
    yield from trend("Loss", lambda job: job.loss, lambda loss: format_loss(loss) + held_out)


def _totals(run: LiveRun) -> Iterator[Text]:
    job = run.job
    totals = job.runs.get(run.lead.header.run_id, job.totals)
    parts = [
        f"{name} {format_energy(joules)} ({', '.join(methods)})"
        for name, joules, methods in (
            ("GPUs", totals.energy.gpu_joules, job.methods),
            ("hosts", totals.energy.host_joules, job.host_methods),
        )
        if joules is not None
    ]
    if not parts:
        yield line("Nothing has been measured yet.")
        return
    yield Text.assemble(("Energy    ", "bold"), ", ".join(parts), no_wrap=True, overflow="ellipsis")
    grid = f", last at {job.grams_per_kwh:.0f} g/kWh" if job.grams_per_kwh is not None else ""
    yield Text.assemble(
        ("Facility  ", "bold"),
        f"{format_energy(totals.facility_joules)} at PUE {run.lead.header.pue:g}, ",
        f"{format_carbon(totals.facility_grams)} (estimated{grid})",
        no_wrap=True,
        overflow="ellipsis",
    )


def _gpus(run: LiveRun, width: int, room: int) -> Iterator[RenderableType]:
    rows = gpu_rows(run.nodes.values())
    shown = len(rows) if len(rows) <= room else max(0, room - 1)
    if shown:
        yield gpu_table(rows[:shown], width)
    if hidden := rows[shown:]:
        odd = sum(1 for row in hidden if row.trouble)
        yield line(f"{len(hidden):,} more GPUs, of which {odd:,} stand out", "dim")


def _events(run: LiveRun, cut: bool) -> Iterator[Text]:
    if run.actions:
        yield Text()
        yield line("Latest actions", "bold")
        for action in reversed(run.actions[-_ACTIONS_SHOWN:]):
            yield line(describe(action), cut=cut)
    if run.warnings:
        yield Text()
        for warning in reversed(run.warnings[-_WARNINGS_SHOWN:]):
            yield line(warning, "yellow", cut)
