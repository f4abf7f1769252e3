"""Real accounts on a real folder, behind caches that are stale and on a clock that is made up.

Each run is a thread, and one runs at a time. Before any call to the file system, a seeded choice
may stall it, kill it or cut it off, while it and the others go on spending.
"""

import errno
import heapq
import os
import random
import threading
from collections import Counter
from types import SimpleNamespace

from greentrain.allowance import account as accounts
from greentrain.allowance import evidence, files, log
from greentrain.allowance.months import month_of, month_span
from greentrain.allowance.records import Process
from greentrain.core.energy import Usage
from tests.unit.allowance.made_up import account, need, write_side_file

CACHE_SECONDS = 60.0


class Killed(BaseException):
    pass


class Run:
    def __init__(self, cluster, number, start, work, watts, machine, tells_work=True, seconds=None):
        """After `seconds` the scheduler kills it."""
        self.cluster, self.number, self.name = cluster, number, f"run-{number}"
        self.start, self.work, self.watts, self.machine = start, work, watts, machine
        self.tells_work, self.least = tells_work, 3 * watts
        self.spent = self.limit = self.blind_until = 0.0
        self.outcome, self.is_private = None, cluster.happens("private ledger")
        self.time_limit = seconds and self.clock() + start + seconds
        self.listings = {}  # by folder: until when it is believed, and its names
        self.turn = threading.Semaphore(0)

    def clock(self):
        return self.cluster.now + self.cluster.skews[self.machine]

    def spend(self, seconds):
        """By the month of its own clock."""
        start, turn = self.clock(), month_span(self.clock())[1]
        is_cut = self.time_limit and start + seconds > self.time_limit and self.outcome is None
        seconds = self.time_limit - start if is_cut else seconds
        for time, part in ((start, min(seconds, turn - start)), (turn, start + seconds - turn)):
            joules = min(self.watts * part, min(self.limit, self.work) - self.spent)
            if joules > 0 and self.outcome is None:
                self.spent += joules
                self.cluster.truth[month_of(time)] += joules
        if is_cut:
            self.cluster.counts["time limit"] += 1
            self.record("running", self.time_limit)
            self.outcome = "killed"

    def live(self):
        cluster = self.cluster
        mine = self._open()
        while mine and self.spent < self.work - 1e-6:
            rest = self.work - self.spent + self.least if self.tells_work and self.spent else None
            try:
                given = mine.renew(need(self.spent, self.watts, self.least, rest))
            except OSError:
                if self.spent >= self.limit - 1e-6:
                    break
                cluster.wait(self, 5.0)
                continue
            assert given.limit.joules >= self.limit - 1e-6, "a slice was taken back"
            cluster.problems.update(given.problems)
            self.limit = given.limit.joules
            cluster.check()
            if given.is_last:
                break
            lasts = (min(self.limit - self.least, self.work) - self.spent) / self.watts
            cluster.wait(self, max(0.5, min(cluster.patience * given.renew_seconds, lasts)))
            if cluster.happens("replaced agent"):
                mine = self._open()
        status = "completed" if self.spent >= self.work - 1e-6 else "budget_exhausted"
        self.limit = self.spent
        self.record(status)
        try:
            mine.close(Usage(self.spent), status)
        except OSError:
            cluster.counts["failed close"] += 1
        return status

    def record(self, status, time=None):
        root = self.cluster.folder.parent
        run_dir = (root / "private" if self.is_private else root) / self.name
        time = time or self.clock()
        write_side_file(run_dir, self.name, self.spent, time, status, time_limit=self.time_limit)

    def _open(self):
        self.cluster.is_calm = True
        try:
            user = f"user-{self.number % 3}"
            return account(
                self.cluster.folder, self.name, user, clock=self.clock, time_limit=self.time_limit
            )
        finally:
            self.cluster.is_calm = False


class Cluster:
    def __init__(self, monkeypatch, folder, seed, now, skews, chances, check=lambda: None):
        """`chances` are by event. `check` is called after each grant."""
        self.folder, self.now, self.skews, self.chances = folder, now, skews, chances
        self.random, self.check = random.Random(seed), check
        self.patience = 6  # renewals are that much rarer than asked, to save time
        self.runs, self.queue, self.errors = [], [], []
        self.truth, self.counts, self.problems = Counter(), Counter(), set()
        self.current, self.is_calm, self.done = None, False, threading.Semaphore(0)
        self._patch(monkeypatch)

    def add(self, **details):
        self.runs.append(Run(self, len(self.runs), **details))

    def happens(self, event):
        happens = self.random.random() < self.chances.get(event, 0.0)
        self.counts[event] += happens
        return happens

    def play(self):
        """Those that were added since the last call."""
        for run in (run for run in self.runs if run.outcome is None):
            heapq.heappush(self.queue, (self.now + run.start, run.number))
            run.thread = threading.Thread(target=self._host, args=(run,), daemon=True)
            run.thread.start()
        self._next()
        self.done.acquire()
        if self.errors:
            raise self.errors[0]

    def wait(self, run, seconds):
        heapq.heappush(self.queue, (self.now + seconds, run.number))
        self._next()
        run.turn.acquire()
        if run.outcome == "killed":
            raise Killed

    def _host(self, run):
        run.turn.acquire()
        try:
            run.outcome = run.live()
        except Killed:
            pass
        except BaseException as error:
            run.outcome = "failed"
            self.errors.append(error)
        self._next()

    def _next(self):
        if not self.queue:
            self.current = None
            return self.done.release()
        time, number = heapq.heappop(self.queue)
        for run in self.runs:
            run.spend(time - self.now)
        self.now, self.current = time, self.runs[number]
        return self.current.turn.release()

    def _before_call(self, run):
        if run.outcome == "killed":
            raise Killed  # again, so that it tidies nothing up
        if self.happens("kill"):
            run.record("running")
            run.outcome = "killed"
            raise Killed
        if self.happens("stall"):
            self.wait(run, self.random.choice((5, 100, 1000)) * self.random.random())
        elif self.happens("overtaking"):
            self.wait(run, self.random.random())
        if self.happens("outage"):
            run.blind_until = self.now + self.random.uniform(1, 300)
        if self.now < run.blind_until:
            raise OSError(errno.EIO, "out of sight")

    def _listing(self, run, folder):
        until, names = run.listings.get(folder, (0.0, None))
        if self.now >= until:
            names = self.real["names"](folder)
            seconds = CACHE_SECONDS * self.random.random() * self.happens("cached listing")
            run.listings[folder] = (self.now + seconds, names)
        return names

    def _look_up(self, run, path):
        """A name that was missing from a cached listing is still missing."""
        for part in (path, *path.parents[:3]):
            until, names = run.listings.get(part.parent, (0.0, None))
            if self.now < until and part.name not in names and "drafts" not in part.parent.parts:
                self.counts["stale miss"] += os.path.lexists(part)
                raise FileNotFoundError(errno.ENOENT, "by the cache")

    def _call(self, name, path, *rest):
        run = self.current
        if run is None or self.is_calm or threading.current_thread() is not run.thread:
            return self.real[name](path, *rest)
        if name == "remove" and self.now < run.blind_until:
            return False
        try:
            self._before_call(run)
        except OSError:
            if name == "remove":
                return False
            raise
        if name in ("names", "read"):
            self._look_up(run, path)
        if name == "names":
            return self._listing(run, path)
        result = self.real[name](path, *rest)
        if name == "refresh":
            run.listings.pop(path, None)
        if name in ("link", "rename") and self.happens("retransmission"):
            code = errno.EEXIST if name == "link" else errno.ENOENT
            raise OSError(code, "asked twice")
        return result

    def _still_runs(self, machine, pid, born):
        if machine != self._machine() or not pid:
            return None
        return self.runs[pid - 1].outcome is None

    def _machine(self):
        return self.current.machine if self.current else "login"

    def _patch(self, monkeypatch):
        calls = ("read", "write_new", "make_folder", "names", "refresh", "link", "rename", "remove")
        self.real = {name: getattr(files, name) for name in calls}
        self.real["refresh"] = self.real["names"]
        for name in calls:
            monkeypatch.setattr(files, name, lambda *args, name=name: self._call(name, *args))
        monkeypatch.setattr(log, "SEGMENT_ENTRIES", 4)
        monkeypatch.setattr(log, "KEPT_SEGMENTS", 2)
        monkeypatch.setattr(
            log, "time", SimpleNamespace(sleep=lambda seconds: self.wait(self.current, seconds))
        )
        monkeypatch.setattr(evidence, "still_runs", self._still_runs)
        monkeypatch.setattr(evidence, "machine_id", self._machine)
        monkeypatch.setattr(accounts, "_EVIDENCE_SECONDS", None)
        monkeypatch.setattr("greentrain.allowance.status._EVIDENCE_SECONDS", None)
        monkeypatch.setattr(accounts, "_SUSPECTS_PER_RENEWAL", 1000)
        monkeypatch.setattr(
            accounts, "_process", lambda pid: Process(self._machine(), self.current.number + 1, 0.0)
        )
