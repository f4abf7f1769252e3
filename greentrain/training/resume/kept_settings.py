"""What a resume keeps of its run's settings, and whether the run's budget has room for it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from greentrain.carbon.sources import check_carbon_settings, load_series, names_service
from greentrain.core.errors import GreentrainError
from greentrain.ledger.records import Change, Lineage
from greentrain.ledger.requests import standing, with_changes
from greentrain.settings import Settings
from greentrain.training.log import warn

_PLACE = ("region", "intensity")
_OF_TIMES = ("intensity_timezone", "intensity_date_order")  # of either kind of file
_OF_A_FILE = ("intensity_basis", "intensity_column", "intensity_unit", *_OF_TIMES)
_PRICE = ("price", "price_series", "price_column", "price_unit")
_BUDGET = ("budget", "scope", "reserve", "on_exhausted", "anneal")
_FACILITY = ("pue", "wue", "market_intensity", "host_watts")
_EMBODIED = ("embodied_gpu", "embodied_node", "hardware_years")
_TOTALS = ("total_steps", "total_tokens")
_PASSED_ON = (*_PLACE, *_OF_A_FILE, *_PRICE, *_BUDGET, *_FACILITY, *_EMBODIED, *_TOTALS, "site")
Given = Mapping[str, Any]


def passed_on(settings: Given) -> dict[str, Any]:
    """The settings that go into a checkpoint. It may be published, so it holds no others."""
    return {name: value for name, value in settings.items() if name in _PASSED_ON}


def without_budget(settings: Given) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _BUDGET}


def without_services(lineage: Lineage) -> Lineage:
    """For settings that someone else may have written, which must not turn on network use."""
    settings = tuple(map(dict, lineage.settings))
    for one in settings:
        one.pop("allowance", None)  # nor spend a folder's allowance
        source = {"intensity": str(one["intensity"])} if "intensity" in one else {}
        if names_service(Settings.parse(source)):
            del one["intensity"]
    return replace(lineage, settings=settings)


def with_kept(settings: Settings, earlier: Iterable[Given], warns: bool = True) -> Settings:
    """`settings`, with what they do not name taken from the first of `earlier` that does."""
    given = settings.given
    for old in earlier:
        for group in _groups(settings.given, old):
            more = {name: old[name] for name in group if name in old and name not in given}
            if more and (problem := _problem(both := {**more, **settings.given}, more)) is None:
                settings = Settings.parse(both)
            elif more and warns:
                warn(f"The run's {_listed(more)} cannot be kept: {problem}. Set it again.")
    if warns and (kept := {k: v for k, v in settings.given.items() if k not in given}):
        warn(f"Keeping the run's {_listed(kept)}, which this resume does not set.")
    return settings


def kept_changes(given: Given, changes: Iterable[Change], attempt: int | None) -> Sequence[Change]:
    """Those that stand. One made in this very attempt outranks any setting of its script."""
    return [
        one if standing([one], given) else replace(one, was=given.get(one.name))
        for one in changes
        if one.attempt == attempt or standing([one], given)
    ]


def with_changes_kept(
    settings: Settings, changes: Sequence[Change], warns: bool = True
) -> tuple[Settings, tuple[Change, ...]]:
    changed = with_changes(settings.given, changes)
    new = {one.name: one.value for one in changes if one.value != settings.given.get(one.name)}
    if new and (problem := _problem(changed)):
        warn(f"The run's {_listed(new)} cannot be kept: {problem}. Set it again.")
        return settings, ()
    if new and warns:
        warn(f"Keeping {_listed(new)} from `greentrain set`. A new value in the job overrides it.")
    return Settings.parse(changed) if new else settings, tuple(changes)


def names_another_place(settings: Given, before: Given) -> bool:
    return any(settings.get(name) != before.get(name) for name in (*_PLACE, "pue"))


def is_spent(settings: Settings, stopped_under: Given | None) -> bool:
    """Whether a run that its budget has stopped has been given no more room since.

    What the stop left over was its safety margin. Without this test, each resume would spend some
    of it on measuring a step, and on one more checkpoint.
    """
    if stopped_under is None or _problem(passed_on(stopped_under)):
        return False
    old = Settings.parse(passed_on(stopped_under))
    limits = {budget.dimension: budget.value for budget in settings.budget}
    totals = ((getattr(settings, name), getattr(old, name)) for name in _TOTALS)
    same = ("scope", "reserve", "on_exhausted", "pue", "price", *_PLACE)
    return (
        bool(old.budget)
        and all(limits.get(one.dimension, 2 * one.value) <= one.value for one in old.budget)
        and all(now is None or now >= (then or float("inf")) for now, then in totals)
        and all(getattr(settings, name) == getattr(old, name) for name in same)
    )


def spent_message(settings: Settings, consequence: str) -> str:
    budget = " and ".join(map(str, settings.budget))
    return f"The run has used up its budget of {budget}, so {consequence}. Raise it to go on."


def _groups(given: Given, old: Given) -> Iterator[tuple[str, ...]]:
    """The settings that are kept together. Those of a place are dropped if the run moves."""
    named = {name: given[name] for name in ("site", *_PLACE) if name in given}
    if not named:
        yield ("region",)
        yield ("intensity", *_OF_A_FILE) if "intensity" in old else _OF_A_FILE[:1]
    if "price" not in given:
        keeps_file = "price_series" in old and "price_series" not in given
        yield (*_PRICE, *_OF_TIMES) if keeps_file else _PRICE[:1]
    if all(old.get(name, value) == value for name, value in named.items() if name != "intensity"):
        yield _FACILITY
    yield _EMBODIED
    yield ("allowance",)
    if "budget" not in given:
        yield _BUDGET


def _problem(given: Given, kept: Collection[str] = ()) -> str | None:
    """Only the files that the `kept` settings bear on are read, since one may take seconds."""
    try:
        settings = Settings.parse(given)
        if any(name in kept for name in (*_PLACE, *_OF_A_FILE)):
            check_carbon_settings(settings)
            load_series(settings)
        if "allowance" in kept and settings.allowance and not settings.allowance.is_dir():
            return f"{settings.allowance} is gone"
        if settings.price_series and any(name in kept for name in ("region", *_PRICE, *_OF_TIMES)):
            if not settings.price_series.is_file():
                return f"{settings.price_series} is gone"
            from greentrain.carbon.prices import open_prices

            open_prices(settings)
    except GreentrainError as error:
        return str(error)
    return None


def _listed(settings: Given) -> str:
    texts = {k: "; ".join(map(str, v)) if isinstance(v, list) else v for k, v in settings.items()}
    return ", ".join(f"{name}={value!r}" for name, value in texts.items())
