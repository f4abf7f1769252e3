"""What must hold of any panel once Grafana has transformed its replies and applied its settings."""

from itertools import pairwise

from tests.jobs.exporters import front_end
from tests.jobs.exporters.boards import FILLER

_NEVER_SHOWN = ("NaN", "undefined", "null", "Invalid", "${", "Value", FILLER)


def with_gaps(panel, full_view, empty_view):
    """Real replies: all with data, each in turn without, and all without."""
    full, empty = full_view.replies(panel), empty_view.replies(panel)
    yield full
    for index in range(len(full) if len(full) > 1 else 0):
        yield [*full[:index], empty[index], *full[index + 1 :]]
    yield empty


def table_rows(shown):
    [frame] = shown["frames"]
    return sorted(map(list, zip(*(column["texts"] for column in frame), strict=True)))


def faults(cases):
    """(title, fault) for everything that is wrong with these (panel, replies)."""
    return {
        (panel["title"], fault)
        for (panel, replies), shown in zip(cases, front_end.display(cases), strict=True)
        for check in (_texts, _OF_TYPE[panel["type"]])
        for fault in check(panel, replies, shown)
    }


def _columns(shown):
    return [column for frame in shown["frames"] for column in frame]


def _texts(panel, replies, shown):
    texts = [text for item in shown["reduced"] for text in (item.get("title", ""), item["text"])]
    texts = texts or [text for item in _columns(shown) for text in (item["name"], *item["texts"])]
    yield from (f"shows {word}" for word in _NEVER_SHOWN if any(word in text for text in texts))
    if not (shown["knows_unit"] or panel["fieldConfig"]["defaults"]["unit"].startswith("suffix:")):
        yield "has an unknown unit"  # Grafana would print its name after the unscaled number


def _styles(panel, replies, shown):
    configs = {column["name"]: column["config"] for column in _columns(shown)}
    for override in panel["fieldConfig"].get("overrides", ()):
        [name] = override["matcher"]["options"]["names"]
        if name not in configs:
            if all(replies):
                yield "styles a field that it lacks"
            continue
        applied = configs[name] | {f"custom.{k}": v for k, v in configs[name]["custom"].items()}
        if any(applied.get(item["id"]) != item["value"] for item in override["properties"]):
            yield "loses a style"


def _numbers(panel, replies, shown):
    [reply] = replies
    if len(shown["reduced"]) != max(len(reply), 1):
        yield "loses or adds values"
    if not reply and shown["reduced"][0]["text"] != panel["fieldConfig"]["defaults"]["noValue"]:
        yield "does not say why it is empty"


def _lines(panel, replies, shown):
    yield from _styles(panel, replies, shown)
    names = [column["name"] for column in _columns(shown) if column["type"] == "number"]
    if len(set(names)) != sum(map(len, replies)):
        yield "has lines that share a name"


def _trend(panel, replies, shown):
    """Grafana draws nothing but an error unless it gets one frame whose x rises strictly."""
    yield from _styles(panel, replies, shown)
    if replies[-1]:
        [frame] = shown["frames"]
        [across] = [item["values"] for item in frame if item["name"] == panel["options"]["xField"]]
        if None in across or any(left >= right for left, right in pairwise(across)):
            yield "has an x that does not rise"
        if len(frame) != sum(map(len, replies)):
            yield "loses or adds lines"


def _table(panel, replies, shown):
    yield from _styles(panel, replies, shown)
    # Grafana compares a row with each row that has its values of the labels in every reply.
    shared = set.intersection(*({key for it in reply for key in it["metric"]} for reply in replies))
    for reply in replies:
        if len({tuple(it["metric"].get(key) for key in shared) for it in reply}) < len(reply):
            yield "merges in quadratic time"
    [frame] = shown["frames"]
    given = [it for reply in replies for it in reply if FILLER not in it["metric"].values()]
    figures = [column["values"] for column in frame if column["type"] != "string"]
    if sum(value is not None for values in figures for value in values) != len(given):
        yield "loses or adds cells"
    if len(frame[0]["values"]) != len({tuple(it["metric"].get(k) for k in shared) for it in given}):
        yield "loses or adds rows"
    if panel["options"]["sortBy"][0]["displayName"] not in [column["name"] for column in frame]:
        yield "is sorted by a column that it lacks"
    if given and "${__data" in frame[0].get("link", ""):
        yield "has a broken link"


_OF_TYPE = {
    "stat": _numbers,
    "bargauge": _numbers,
    "timeseries": _lines,
    "trend": _trend,
    "table": _table,
}
