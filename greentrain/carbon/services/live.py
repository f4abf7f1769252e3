"""A service's intensity, fetched on a thread of its own and cached on disk."""

from __future__ import annotations

import math
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread
from zlib import crc32

import msgspec
from msgspec.structs import replace

from greentrain.carbon.intensity import Intensity
from greentrain.carbon.series import HOLD_SECONDS, IntensitySeries, RatePoint
from greentrain.carbon.services.clients import Service
from greentrain.carbon.services.replies import BadReply, Reply
from greentrain.core.errors import SettingError
from greentrain.core.io.atomic import write_atomically
from greentrain.core.io.http import RemoteError
from greentrain.core.units import DAY, HOUR

FIRST_ANSWER_SECONDS = 5.0
FIRST_RETRY_SECONDS = 30.0
LONGEST_RETRY_SECONDS = HOUR
KEPT_SECONDS = 28 * DAY
FORECAST_SECONDS = HOUR  # between requests, where a forecast takes one of its own
NO_ANSWER = "the service gave no recent value, so a yearly mean is used"


class LiveIntensity:
    """An `IntensitySource` that owns the thread that polls a service, and the cache on disk.

    It waits briefly for a first answer, so that a refused token fails before training starts.
    """

    def __init__(
        self,
        service: Service,
        fallback: Intensity,
        warn: Callable[[str, str], None],
        looks_ahead: bool = False,
    ) -> None:
        """`looks_ahead`: also ask for the forecast and the recent past, to pace a run by."""
        self._service = service
        self._recent_due = self._forecast_due = 0.0 if looks_ahead else math.inf
        self._fallback = replace(fallback, filled=NO_ANSWER)
        self._warn = warn
        self._failures: deque[RemoteError] = deque(maxlen=1)  # told on the caller's thread
        self._closed, self._tried = Event(), Event()
        self._cache = _cache_path(service)
        self._fetched, self._reply = _read_cache(self._cache) if self._cache else (0.0, None)
        # The last weeks, and the service's forecast if it gave one.
        self.series = self._reply.series() if self._reply else None
        delay = min(service.poll_seconds, self._fetched + service.poll_seconds - time.time())
        Thread(target=self._poll, args=(delay,), name="intensity", daemon=True).start()
        if delay <= 0 and not self._tried.wait(FIRST_ANSWER_SECONDS):
            self._failures.append(RemoteError("no answer yet"))
        if self._failures and self._failures[0].is_refusal:
            self.close()
            raise _unusable(service, self._failures[0])

    def at(self, unix_time: float) -> Intensity:
        if self._failures:
            self._warn(
                "intensity-service",
                f"{self._service.title}: {self._failures.pop()}. greentrain keeps trying, and "
                "marks the values that it fills in meanwhile.",
            )
        series = self.series
        if series and series.start - HOLD_SECONDS <= unix_time < series.end + HOLD_SECONDS:
            return series.at(unix_time)
        return self._fallback

    def close(self) -> None:
        self._closed.set()

    def _poll(self, delay: float) -> None:
        retry = FIRST_RETRY_SECONDS
        if delay > 0:  # the cache is fresh, but perhaps from a run that did not look ahead
            self._look_ahead()
        while not self._closed.wait(max(0.0, delay)):
            try:
                self._fetch()
                self._tried.set()
                self._look_ahead()
                delay, retry = self._service.poll_seconds, FIRST_RETRY_SECONDS
            except Exception as error:  # whatever a server sends, the thread must go on
                failure = _as_remote_error(error)
                self._failures.append(failure)
                delay = min(LONGEST_RETRY_SECONDS, max(retry, failure.retry_seconds))
                retry = min(LONGEST_RETRY_SECONDS, 2 * retry)
                self._tried.set()

    def _fetch(self) -> None:
        now = time.time()
        reply = self._service.current(now)
        if not reply.points:
            raise BadReply("the reply holds no value")
        self._fetched = now
        self._keep(reply, reply.points)

    def _look_ahead(self) -> None:
        """Failures get no warning: a subscription may lack both, and pacing can do without."""
        now = time.time()
        if now >= self._forecast_due:
            self._forecast_due = now + self._add(self._service.forecast, FORECAST_SECONDS)
        if now >= self._recent_due:
            self._recent_due = now + self._add(lambda: self._service.recent(now), math.inf)

    def _add(self, ask: Callable[[], Reply | None], lasts_seconds: float) -> float:
        """Returns how long to wait before asking again."""
        try:
            reply = None if self._closed.is_set() else ask()
        except Exception as error:
            failure = _as_remote_error(error)
            return DAY if failure.is_refusal else max(FORECAST_SECONDS, failure.retry_seconds)
        # These points are of the same kind as the present value, so its reply is reused.
        if reply and self._reply and reply.period_seconds == self._reply.period_seconds:
            self._keep(self._reply, reply.points)
        return lasts_seconds

    def _keep(self, reply: Reply, news: list[RatePoint]) -> None:
        """Merge `news` into the known points. An actual value and a forecast are kept apart."""
        known = {point.time: point for point in self._reply.points} if self._reply else {}
        for new in news:
            old = known.get(new.time, new)
            known[new.time] = RatePoint(
                new.time,
                old.actual if new.actual is None else new.actual,
                old.forecast if new.forecast is None else new.forecast,
            )
        first = min([self._fetched - KEPT_SECONDS, *(point.time for point in news)])
        self._reply = reply._replace(points=[one for one in known.values() if one.time >= first])
        self.series = self._reply.series()
        if self._cache:
            with suppress(OSError):  # a home folder may be read-only on compute nodes
                self._cache.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self._cache, msgspec.json.encode((self._fetched, self._reply)))


def fetch_past(service: Service, start: float, end: float) -> IntensitySeries:
    """The service's record of a finished run. It blocks, and raises SettingError on failure."""
    start, end = start // HOUR * HOUR, min(end + HOUR, time.time())
    found: list[Reply] = []
    try:
        while not found or start < end:
            stop = min(end, start + service.longest_range_seconds)
            found.append(service.past(start, stop))
            start = stop
        if not (points := [point for reply in found for point in reply.points]):
            raise BadReply("it has no values for the time of this run")
    except RemoteError as error:
        raise _unusable(service, error) from None
    return found[0]._replace(points=points).series()


def _as_remote_error(error: Exception) -> RemoteError:
    """Only the type of any other error is told, since its text may hold a secret."""
    return error if isinstance(error, RemoteError) else RemoteError(type(error).__name__)


def _unusable(service: Service, error: RemoteError) -> SettingError:
    fix = f"Check {service.credentials}, the zone, and what your plan includes"
    fix = fix if error.is_refusal else "Try again later, or give a downloaded file"
    return SettingError(f"intensity: {service.title} {service.zone}: {error}. {fix}")


def _cache_path(service: Service) -> Path | None:
    with suppress(RuntimeError):  # a container's user may have no home
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return home / "greentrain" / f"intensity-{crc32(service.key.encode()):08x}.json"
    return None


def _read_cache(path: Path) -> tuple[float, Reply | None]:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        fetched, reply = msgspec.json.decode(path.read_bytes(), type=tuple[float, Reply])
        if reply.points and reply.period_seconds > 0:
            return fetched, reply
    return 0.0, None
