"""What only the lead node's agent does: add up the job, run the controller, issue orders."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from greentrain.agent.ipc.gpu_levels import pack
from greentrain.agent.ipc.protocol import Assignment, LeadUpdate, Loaded, NodeReport, RankState
from greentrain.agent.lead.action_log import ActionLog
from greentrain.agent.lead.job_totals import JobTotals
from greentrain.agent.lead.spending import RunSpending
from greentrain.agent.measuring.node import Node, mean_loss, shared_precisions
from greentrain.agent.notices import Notices
from greentrain.carbon.intensity import Intensity, IntensitySource
from greentrain.carbon.prediction import Forecaster
from greentrain.control.core import Core
from greentrain.control.guard.guard import Allocation
from greentrain.control.types import Notice, Observation, Orders, PhaseCost, Plan, StepMark
from greentrain.core.energy import Energy
from greentrain.core.formatting import listed
from greentrain.ledger.records import (
    BudgetState,
    IntensityChanged,
    JobState,
    PriceChanged,
    Record,
    Restored,
    Snapshot,
)
from greentrain.settings import Settings

_SILENT_AFTER_SECONDS = 5.0
_HUNG_AFTER_SECONDS = 60.0
_RATE_WINDOW_SECONDS = 3.0
_report_decoder = msgspec.json.Decoder(NodeReport)


class Lead:
    def __init__(
        self,
        settings: Settings,
        assignment: Assignment,
        node: Node,
        intensity: IntensitySource,
        notices: Notices,
        record: Callable[[Record], None],
        predecessor: Snapshot | None,
    ) -> None:
        header = node.header
        self._settings = settings
        self._node = node
        self._notices = notices
        self._record = record
        self._source = intensity
        self._prices = None
        if settings.price_series:
            from greentrain.carbon.prices import open_prices

            self._prices = open_prices(settings)
        self._forecaster = Forecaster(intensity, self._prices.series if self._prices else None)
        self._intensity: Intensity | None = None
        self._deadline = (
            settings.deadline.unix_time(header.run_started) if settings.deadline else None
        )
        self._state = RankState()
        self._loaded: Loaded | None = None
        self._inherits_load = assignment.restarts > 0  # the agent before has recorded it
        self._tokens_offset = header.first_tokens
        self._recent_marks: deque[StepMark] = deque(maxlen=64)
        self._last_step_time = header.time
        self._progress = (header.first_step, header.first_tokens)
        self._plan = Plan(orders=Orders())
        self.tally = JobTotals()
        self.actions = ActionLog(record, predecessor, assignment.earlier.action_counts)
        prices_anew = assignment.earlier.prices_anew and not assignment.restarts
        if predecessor and (job := predecessor.job) and not prices_anew:
            runs, memory = job.spending_by_run(header.run_id), predecessor.memory
            self._account = RunSpending(settings, header.run_id, runs, job.time, job.attempt_energy)
        else:
            runs, memory = assignment.earlier.runs, assignment.earlier.memory
            self._account = RunSpending(settings, header.run_id, runs, header.time, Energy())
        in_command = not header.wrapper and any(view.wrapper for view in assignment.neighbours)
        allocation = Allocation(
            header.time, header.time_limit, header.world_size, header.wrapper, in_command
        )
        self._core = Core(settings, self._deadline, memory or None, allocation, notices.guard)
        self.controller = self._core.controller

    @property
    def orders(self) -> Orders:
        return self._plan.orders

    @property
    def work_is_done(self) -> bool:
        """Whether the job stands at its total. One that has gone past it had more work to do."""
        if self._node.header.wrapper:  # it tells of a stop only if it cut its command off
            return self._state.stop is None
        job, tokens = self.job(), self._settings.total_tokens
        two_steps = 2 * job.tokens / max(1, job.steps)
        at_tokens = tokens is not None and tokens <= job.tokens < tokens + two_steps
        return job.steps == self._settings.total_steps or at_tokens

    @property
    def resume_time(self) -> float | None:
        """Set once the ranks have stopped for a pause, with work left."""
        total, done = self._settings.total_steps, self._node.progress(self._node.executed_steps)
        return None if total and done >= total else self._state.resume_time

    def hear(self, encoded_reports: Iterable[str], now: float) -> None:
        for encoded in encoded_reports:
            report = _report_decoder.decode(encoded)
            self.tally.update(report, now)
            for notice in report.notices:
                self._notices.add_once(Notice(notice.key, f"{report.node}: {notice.text}"))

    def add_up(self, state: RankState, now: float) -> None:
        """Bring the job's totals up to date. `state` is rank 0's."""
        self._state = state
        self.tally.update(self._node.report(), now)
        self.tally.share_out()
        if sharing := self.tally.sharing_gpus:
            text = (
                f"A GPU that {listed(sharing)} uses is also another node's, as in two containers "
                "on one machine. It is counted once, and so is its part of the host."
            )
            self._notices.add_once(Notice("one-gpu-twice", text, warning=False))
        self.tally.charge_the_silent(now, _SILENT_AFTER_SECONDS + 3 * self.orders.observe_seconds)
        if silent := self._silent_nodes():
            self._notices.warn(
                "silent-node",
                f"No word from {', '.join(silent[:3])}{' and others' * (len(silent) > 3)}. "
                "A silent node is charged at its last known power, as an estimate, "
                "and a budget allows for the most that it could draw.",
            )
        if self._intensity is None:  # so that the first lead update has the first reading
            self._update_intensity(now)
        self._account.charge(now, self.tally.energy, self.tally.machines, self.tally.devices)
        self._update_intensity(now)
        if state.loaded and state.loaded != self._loaded:
            self._adopt(state.loaded, now)
        self._inherits_load = False
        self.actions.note_precision(now, state, self._node.progress(state.precision_step))
        if state.stopped_at is not None and (resume_time := self.resume_time):
            self.actions.note_pause(now, self._node.progress(state.stopped_at), resume_time)
        elif state.stopped_at is not None and state.stop and not self.work_is_done:
            self.actions.note_stop(now, self._node.progress(state.stopped_at), state.stop)

    def steer(self, now: float) -> None:
        observation = self._observe(now)
        self._progress = (observation.steps_done, observation.tokens_done)
        self.actions.note_level(observation, self._node.progress(self._node.executed_steps))
        if not self._recent_marks or observation.mark.step > self._recent_marks[-1].step:
            self._recent_marks.append(observation.mark)
            self._last_step_time = now
        plan = self._core.plan(observation)
        for notice in plan.notices:
            self._notices.add_once(notice)
        sharing = plan.orders.sharing and pack(plan.orders.sharing, self._gpus_by_node())
        self._plan = replace(plan, orders=replace(plan.orders, sharing=sharing))
        self.actions.note_plan(plan)

    def lead_update(self) -> LeadUpdate:
        slowest = min(report.verdict_index for report in self.tally.reports)
        steps, tokens = self._progress
        return LeadUpdate(
            orders=self.orders,
            job=self.job(),
            verdict_index=slowest,
            steps_done=steps,
            tokens_done=tokens,
            parts=self.tally.parts,
        )

    def job(self) -> JobState:
        reports, account = self.tally.reports, self._account
        spent = account.spent()
        watts = self.tally.watts
        job = JobState(
            time=round(self._node.time, 3),
            steps=self._node.progress(self._node.executed_steps),
            tokens=self._tokens_offset + self._attempt_tokens(),
            totals=account.totals,
            carried=account.carried,
            runs=account.runs,
            attempt_energy=account.attempt_energy,
            methods=tuple(sorted({method for report in reports for method in report.methods})),
            host_methods=tuple(sorted({m for report in reports for m in report.host_methods})),
            nodes=self.tally.machines,
            devices=self.tally.devices,
            ranks=sum(report.ranks for report in reports),
            covered_ranks=sum(report.covered_ranks for report in reports),
            silent_nodes=self._silent_nodes(),
            filled_joules=self.tally.filled_joules,
            budgets=tuple(
                BudgetState(budget, getattr(spent, budget.dimension))
                for budget in self._settings.budget
            ),
            deadline=self._deadline,
            forecast=self._plan.forecast,
            grams_per_kwh=account.grams_per_kwh,
            surcharge_per_joule=account.surcharge_per_joule,
            resume_time=self.resume_time,
            lever=self.tally.lever(),
            level=self.actions.level,
            precision=self._state.precision,
            workload=self._state.workload,
            it_watts=watts.it_joules,
            gpu_watts=watts.gpu_joules,
        )
        return self._with_rates(job)

    def _observe(self, now: float) -> Observation:
        tally, settings, heard = self.tally, self._settings, self.tally.heard
        mark, timeline = tally.mark(), self._node.timeline
        margin = Energy(gpu_joules=tally.doubt_joules)
        newest_step = max(report.newest_step for report in heard)
        is_waiting = any(report.waiting_at == newest_step for report in heard)
        finished_step = newest_step if is_waiting else max(one.finished_step for one in heard)
        return Observation(
            time=now,
            spent=self._account.spent(tally.unreported(now) + margin),
            mark=StepMark(mark.step, mark.tokens, mark.seconds, self._in_scope(mark.energy)),
            newest_step=newest_step,
            queued_steps=newest_step - finished_step,
            is_waiting=is_waiting,
            watts=self._in_scope(tally.watts),
            steps_done=self._node.progress(mark.step),
            tokens_done=self._tokens_offset + mark.tokens,
            per_joule=self._account.per_joule(),
            per_second=self._account.per_second(tally.machines, tally.devices),
            lag_seconds=max(tally.tracks[report.node].age_seconds(now) for report in heard),
            lever=tally.lever() if settings.steers else None,
            level=tally.level(self.orders.level),
            gpus=tally.gpus(),
            precisions=shared_precisions([report.precisions for report in heard]),
            precision=self._state.precision,
            precision_step=self._state.precision_step,
            expected=self._state.expected,
            parameters=self._state.workload.parameters,
            grace_seconds=self._state.grace_seconds,
            ahead=self._forecaster.at(now) if settings.steers else None,
            loss=mean_loss([report.loss for report in heard]),
            phase=timeline.phase if timeline.phase in timeline.overheads else None,
            phases={
                name: PhaseCost(total.count, total.seconds, self._in_scope(total.energy))
                for name, total in tally.phases().items()
            },
        )

    def _with_rates(self, job: JobState) -> JobState:
        marks = self._recent_marks
        while len(marks) > 2 and marks[-1].seconds - marks[1].seconds >= _RATE_WINDOW_SECONDS:
            marks.popleft()
        if len(marks) < 2 or (seconds := marks[-1].seconds - marks[0].seconds) <= 0:
            return job
        steps = marks[-1].step - marks[0].step
        if job.time - self._last_step_time > max(_HUNG_AFTER_SECONDS, 10 * seconds / steps):
            return replace(job, tokens_per_second=0.0)  # a job that hangs must not look busy
        return replace(
            job,
            step_seconds=seconds / steps,
            step_joules=(marks[-1].joules - marks[0].joules) / steps,
            tokens_per_second=max(0.0, marks[-1].tokens - marks[0].tokens) / seconds or None,
        )

    def _update_intensity(self, now: float) -> None:
        surcharge = self._prices.surcharge(now) if self._prices else 0.0
        if self._prices and (surcharge != self._account.surcharge_per_joule or not self._intensity):
            since = now if self._intensity else self._account.time
            self._record(PriceChanged(time=since, surcharge_per_joule=surcharge))
            self._account.surcharge_per_joule = surcharge
        intensity = self._source.at(now)
        if intensity != self._intensity:
            since = now if self._intensity else self._account.time
            self._record(IntensityChanged(time=since, intensity=intensity))
            self._intensity = intensity
            self._account.grams_per_kwh = intensity.grams_per_kwh

    def _adopt(self, loaded: Loaded, now: float) -> None:
        before = self._loaded
        from_step = self._node.header.first_step + loaded.at_step
        if before:
            from_step = before.checkpoint.steps + loaded.at_step - before.at_step
        self._loaded, checkpoint = loaded, loaded.checkpoint
        self._account.adopt(checkpoint.runs)
        tracks = self.tally.tracks.values()
        tokens = sum(track.at_step(loaded.at_step).tokens for track in tracks)
        self._tokens_offset = checkpoint.tokens - tokens
        if self._inherits_load:
            return
        self._record(
            Restored(
                time=now,
                from_step=from_step,
                step=checkpoint.steps,
                tokens=checkpoint.tokens,
                carried=self._account.carried,
            )
        )

    def _attempt_tokens(self) -> float:
        """A node that will not be heard from again is taken to have kept up."""
        step, ended = self._node.executed_steps, self._node.status != "running"
        return sum(
            max(track.report.tokens, track.at_step(step).tokens)
            if track.silent or (ended and track.running)
            else track.report.tokens
            for track in self.tally.tracks.values()
        )

    def _in_scope(self, energy: Energy) -> float:
        return energy.in_scope(self._settings.scope, self._settings.pue)

    def gpu_places(self, gpus: Iterable[int]) -> tuple[tuple[str, int], ...]:
        """The node of each GPU, and its place among that node's."""
        places = [(r.node, index) for r in self.tally.in_order for index in range(len(r.gpus))]
        return tuple(places[gpu] for gpu in gpus if gpu < len(places))

    def _gpus_by_node(self) -> tuple[int, ...]:
        return tuple(len(report.gpus) for report in self.tally.in_order)

    def _silent_nodes(self) -> tuple[str, ...]:
        return tuple(name for name, track in self.tally.tracks.items() if track.silent)
