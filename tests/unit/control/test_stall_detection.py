"""The detector, watched every five seconds as the lead does."""

import pytest

from greentrain.control.guard.stall_detection import StallDetector
from greentrain.control.types import Goal, Observation, Standstill, StepMark
from greentrain.core.energy import Usage
from greentrain.settings import Settings

LOOK_SECONDS, WATTS = 5.0, 100.0


class Job:
    def __init__(self, steps=20, step_seconds=1.0, **settings):
        self.goal, self.detector = Goal.of(Settings.parse(settings), 0.0), StallDetector()
        self.time = self.moved = 0.0
        self.mark, self.news = StepMark(), []
        self.train(steps, step_seconds)

    def train(self, steps, seconds=1.0):
        for _ in range(steps):
            self.wait(seconds)
            self.mark, self.moved = StepMark(self.mark.step + 1, 0.0, self.time), self.time
            self.look()
        return self

    def wait(self, seconds, queued=0, more=None, **standstill):
        """Returns the seconds since the last step at which there was news."""
        known, until = len(self.news), self.time + seconds
        while self.time < until:
            self.time = min(until, self.time + LOOK_SECONDS)
            self.look(queued, more, **standstill)
        return [time - self.moved for time, _ in self.news[known:]]

    def look(self, queued=0, more=None, **standstill):
        seen = Observation(
            goal=self.goal,
            time=self.time,
            spent=Usage(WATTS * self.time),
            mark=self.mark,
            newest_step=self.mark.step + queued,
            queued_steps=queued,
            steps_done=self.mark.step,
            tokens_done=0.0,
            per_joule=Usage(),
            per_second=Usage(),
            standstill=Standstill(self.time - self.moved, **standstill),
            **(more or {}),
        )
        self.news += [(self.time, span) for span in self.detector.observe(seen, LOOK_SECONDS)]

    @property
    def last(self):
        return self.news[-1][1]


@pytest.mark.parametrize(("step_seconds", "limit"), [(0.01, 60), (1, 60), (6, 60), (300, 3000)])
def test_the_warning_comes_within_a_minute_or_ten_steps(step_seconds, limit):
    job = Job(step_seconds=step_seconds)

    (warned,) = job.wait(limit + 100)
    job.train(1, step_seconds)

    assert limit - 6 <= warned <= limit
    assert job.last.has_stepped
    assert job.last.end - job.last.start == pytest.approx(limit + 100, abs=step_seconds)
    assert job.detector.stalled_joules == pytest.approx(WATTS * (limit + 100 + step_seconds))


def test_start_up_and_compilation_are_no_stall_and_delay_no_warning():
    job = Job(steps=0).train(1, 9000).train(2, 600).train(10)

    assert job.news == []
    assert job.wait(100) == [55]


def test_steps_after_a_change_of_precision_may_compile():
    job = Job(steps=1, step_seconds=100).train(20)

    assert job.wait(300, more={"precision_step": 21}) == []


@pytest.mark.parametrize(
    "cause", [{"is_excused": True}, {"is_working": True}, {"more": {"is_waiting": True}}]
)
def test_what_is_excused_does_not_count(cause):
    job = Job(on_stall="abort")

    assert job.wait(1000, **cause) == []
    assert job.wait(60) == [1055]


def test_work_after_the_total_is_no_stall_but_a_run_past_it_can_stall():
    job = Job(total_steps=20)

    assert job.wait(1000) == []
    assert job.train(5).wait(60) == [55]


def test_a_long_queue_gets_time_to_drain():
    assert Job(step_seconds=2).wait(400, queued=100) == [pytest.approx(295)]


def test_the_time_in_which_the_agent_was_suspended_too_does_not_count():
    job = Job(on_stall="abort")
    job.time += 3600
    job.look()

    assert job.train(1).news == []


def test_a_break_in_a_rhythm_is_learned_but_hides_no_other_stall():
    job = Job(steps=100)
    job.wait(200)
    job.train(100)

    assert job.wait(250) == []
    assert job.train(100).last.recurs
    assert job.last.step == 100
    assert job.wait(200) == []
    assert job.train(37).wait(60) == [55]
    assert job.train(63).wait(1000) == [pytest.approx(400, abs=10)]  # the break itself hangs


def test_neither_a_late_report_nor_the_ranks_death_ends_a_stall():
    job = Job()
    job.wait(60)
    job.moved += 3

    assert job.wait(20, queued=1) == []
    assert job.wait(20, is_excused=True) == []


@pytest.mark.parametrize(
    ("settings", "standstill", "aborts"),
    [
        ({"on_stall": "abort"}, {}, True),
        ({}, {}, False),
        ({"on_stall": "abort"}, {"may_be_working": True}, False),
        ({"on_stall": "abort"}, {"has_left_loop": True}, False),
        ({"on_stall": "abort", "total_steps": 99}, {"has_left_loop": True}, True),
    ],
)
def test_only_a_job_that_is_surely_stuck_is_aborted(settings, standstill, aborts):
    job = Job(**settings)

    assert job.wait(1000, **standstill) == [55, 90][: 1 + aborts]
    assert job.last.aborts == aborts
