"""What every integration adds to a Monitor: micro-batches, and what the framework knows."""

from __future__ import annotations

import math
import pickle
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from greentrain.carbon.sources import check_carbon_settings
from greentrain.core.errors import SettingError
from greentrain.core.units import JOULES_PER_KWH
from greentrain.integrations.batches import packed_positions, sample_count, token_shape
from greentrain.ledger.records import JobState, Workload
from greentrain.settings import Settings, resolve_settings
from greentrain.settings.arguments import given_arguments
from greentrain.training.flops import model_workload
from greentrain.training.gpu.deferred import Deferred, is_capturing, is_on_device
from greentrain.training.gpu.eager import never_compiled
from greentrain.training.log import inform
from greentrain.training.losses import READING_LOSS, mean_loss
from greentrain.training.monitor import Monitor
from greentrain.training.precision import FIXED_ENGINES
from greentrain.training.precision.following import check_fp8
from greentrain.training.precision.fp8_linear import Fp8Linears
from greentrain.training.resume.checkpoint_state import Saved, from_state


class Fixed(NamedTuple):
    """Why bf16 cannot be switched on."""

    reason: str
    rules_out_fp8: bool = False  # our own FP8 layers would fail for the same reason


STATE_KEY = "greentrain"  # the name of our state in a framework's checkpoint
SHARED_TOKENS = Fixed(
    "ranks exchange activations, and could not all change their type safely", rules_out_fp8=True
)
DATA_PARALLEL = Fixed(
    "nn.DataParallel does not pass it on to its copies; launch one process per GPU",
    rules_out_fp8=True,
)
FIXED_BY = {engine: Fixed(reason, rules_out_fp8=True) for engine, reason in FIXED_ENGINES.items()}
BatchCounter = Callable[[Any], Any]
_COUNTERS = ("count_tokens", "count_samples")


class TrainerMonitor(Monitor):
    """A Monitor that adds up micro-batches into steps, and takes defaults from a framework.

    It owns the current step's tokens, samples and loss, and the model whose FLOPs it reports.
    """

    _step_loss: Any
    _step_losses: int

    def __init__(
        self,
        *,
        count_tokens: BatchCounter | None = None,
        count_samples: BatchCounter | None = None,
        **settings: Any,
    ) -> None:
        for unit, counter in (("token", count_tokens), ("sample", count_samples)):
            if counter is not None and not callable(counter):
                raise SettingError(
                    f"count_{unit}s should be a function from a batch to its {unit} count"
                )
        super().__init__(**settings)
        self.token_counter, self.sample_counter = count_tokens, count_samples

    def _prepare(self, settings: Settings) -> None:
        super()._prepare(settings)
        self._user_settings = dict(settings.given)
        self.token_counter = self.sample_counter = None
        self.sequence_parts = 1  # ranks that are each given a part of the same samples
        self._switch.awaits_trainer = True
        self._model: Any = None
        self._model_parts = 1
        self.saves_frozen = True  # whether checkpoints hold the frozen weights too
        self._described_length = 0.0
        self._clear_step()
        self._positions = self._position_pairs = 0.0
        self._packed: list[tuple[int, Deferred]] = []  # tokens, and their mean position

    def metrics(self) -> dict[str, float]:
        """The whole run's figures, for a logger. A few seconds old at most; it never waits."""
        job = self.live
        if job is None or job.totals.energy.it_joules is None:
            return {}
        gpu_joules = job.totals.energy.gpu_joules
        methods = {*job.methods, *job.host_methods}
        used = [state.spent / state.budget.value for state in job.budgets]
        values = {
            "facility_kwh": job.totals.facility_joules / JOULES_PER_KWH,
            # A counter that has yet to tick has measured nothing.
            "gpu_kwh": gpu_joules / JOULES_PER_KWH if gpu_joules else None,
            "kg_co2e": job.totals.facility_grams / 1000,
            "it_watts": job.it_watts,
            "tokens_per_second": job.tokens_per_second,
            "samples_per_second": None if job.tokens else job.samples_per_second,
            "budget_used": max(used, default=None),
            "lr_scale": self.last_lr_scale if self._progress.anneals else None,
            # Loggers take only numbers, so this is how a chart says what it rests on.
            "estimated": "estimated" in methods or bool(job.silent_nodes),
            "simulated": "simulated" in methods,
        }
        return {f"greentrain/{k}": float(v) for k, v in values.items() if v is not None}

    @property
    def last_lr_scale(self) -> float:
        """What annealing multiplied the rates by in the latest step."""
        return self._progress.cooldown.scale_at(self._progress.steps)

    def true_rates(self, optimizers: Iterable[Any]) -> AbstractContextManager[None]:
        """Inside, the optimizers show the rates of the coming step, for a logger."""
        return self._annealer.scaler.shown(optimizers)

    def save_before_cooldown(self, save: Callable[[], object]) -> None:
        """`save` returns the path. With other ranks waiting in it, a failure must be raised."""
        if session := self._session:
            is_alone = session.world.size == 1
            with self.guard("The checkpoint before the cooldown") if is_alone else nullcontext():
                path = save()
                if session.world.rank == 0 and not self.settings.quiet:
                    inform(f"Saved {path}; with a larger budget, resume from it.")

    def expect_at_stop(self, *phases: str) -> None:
        """A stop will set off these phases besides its checkpoint, so room is kept for them."""
        if self._session:
            self._session.announce(at_stop=phases)

    def may_evaluate_at_stop(self) -> bool:
        """After a stop; the same on every rank. If there is no room, the user is told."""
        session = self._session
        if session is None or not session.state.at_stop:
            return False
        if skips := session.follower.verdict.skips_phases:
            session.notice(
                "no-last-evaluation",
                "There is no room for an evaluation at the stop, so the best model is chosen "
                "without the latest steps. They are in the stop's checkpoint.",
            )
        return not skips

    def saved_state(self) -> dict[str, Any]:
        """`state_dict`, or nothing if that fails: a checkpoint matters more than our part of it."""
        with self.guard("Saving the monitor's state"):
            return self.state_dict()
        return {}

    def guard(self, part: str) -> AbstractContextManager[None, bool | None]:
        """What fails inside is reported once, and does not reach the training loop."""
        return self._session.guard(part) if self._session else suppress(Exception)

    def as_phase(self, name: str) -> Callable[..., Any]:
        """A hook that makes a framework's method the phase `name`."""

        def around(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with self.phase(name):
                return inner(*args, **kwargs)

        return around

    def suggest(self, *, stage: float | None = None, **counts: float | None) -> None:
        """Before `start`: the framework's `replicas` and `total_steps`. The user's settings win."""
        if "total_tokens" in self._user_settings:
            counts.pop("total_steps", None)
        usable = {key: int(n) for key, n in counts.items() if n and 0 < n < math.inf}
        if stage is not None:
            usable["stage"] = int(stage)
        self.settings = Settings.parse(usable | self._user_settings)

    def resume_at(self, step: int | None, state: Mapping[str, Any] | None) -> None:
        """Take on the framework's step, whatever step the run directory had reached."""
        if state:
            saved = from_state(state)
            if step is not None and step != saved.steps:  # it was saved before we saw the step
                state = {**state, **_at_the_rate_of(saved, step)}
            self.load_state_dict(state)
        elif step is not None and (step != self.steps or self._pending):
            self.load_state_dict(_at_the_rate_of(self.live or Saved(0, 0.0), step))

    def is_continued_by(self, step: int, state: Mapping[str, Any] | None) -> bool:
        """Whether training from `step` goes on with this monitor's run, or begins another."""
        if self._progress.session is None:
            return True
        if state:
            origin = from_state(state).origin
            return origin is not None and origin.run_id == self._progress.session.header.run_id
        return step > 0 and self.steps > 0

    def watch_model(
        self,
        model: Any,
        *,
        fixed: Fixed | str | None = None,
        switched: Iterable[Any] | None = None,
        parts: int | None = None,
    ) -> None:
        """After `start`: take FLOPs from `model`, and offer precisions. `fixed` rules out bf16.

        `switched` are the modules to run under autocast, if not the model itself. `parts` is the
        number of ranks that share the model's layers, if not `replicas`.
        """
        settings = (self._session or self).settings
        fixed = Fixed(fixed) if isinstance(fixed, str) else fixed
        if settings.tries_fp8:
            if fixed and fixed.rules_out_fp8 and isinstance(self._switch.fp8, Fp8Linears):
                self.refuse_precision("fp8", fixed.reason)
            self._switch.wrap(model, ("fp8",))
            if self._session:
                check_fp8(self._switch, self._session)
        if "bf16" in settings.precisions[1:]:
            if fixed := fixed or (SHARED_TOKENS if settings.replicas > 1 else None):
                self.refuse_precision("bf16", fixed.reason)
            else:
                with self.guard("Preparing the model for bf16"):
                    for module in switched or [model]:
                        self.wrap(module)
        self._model, self._model_parts = model, parts or settings.replicas
        self._positions = self._position_pairs = 0
        self._describe(0.0)

    def add_micro_batch(
        self,
        batch: Any = None,
        tokens: Any = None,
        loss: Any = None,
        copies: int = 1,
        samples: Any = None,
    ) -> None:
        """`copies` lets one rank count for those of its replicas that never see the batch."""
        if not self.running:
            return
        with self.guard("Counting a batch's tokens"):
            self._add_tokens(batch, tokens, copies)
        with self.guard("Counting a batch's samples"):
            self._add_samples(batch, samples, copies)
        self.add_loss(loss)

    @never_compiled
    def add_loss(self, loss: Any, scale: float = 1) -> None:
        """A micro-batch's. Only a step whose loss will be sampled does any work on the GPU."""
        if loss is not None and self.wants_loss:
            with self.guard(READING_LOSS):
                if is_on_device(loss) and is_capturing(loss.device):
                    return  # it has no value yet, and our sums would become part of the graph
                loss = mean_loss(loss) if scale == 1 else mean_loss(loss) * scale
                self._step_loss = self._step_loss + loss if self._step_losses else loss
                self._step_losses += 1

    @property
    def wants_loss(self) -> bool:
        own = self._counters
        return self.running and (own.steps + 1 >= own.next_loss or self._switch.has_choice)

    def add_rows(self, rows: int, seq_len: int) -> None:
        """Attention costs a token its row's length, so that is averaged over tokens, not rows."""
        self._positions += rows * seq_len
        self._position_pairs += rows * seq_len**2

    def end_step(self, losses_add_up: bool = False) -> None:
        """The optimizer has stepped. Some frameworks give each micro-batch's share of the loss."""
        tokens, loss, count = self._step_tokens, self._step_loss, self._step_losses
        samples = self._step_samples
        self._clear_step()
        if count > 1 and not losses_add_up:
            loss = loss / count
        Monitor.step(self, tokens, loss if count else None, samples)
        has_arrived = False
        if self._packed:
            with self.guard("Counting a batch's tokens"):
                has_arrived = self._add_packed_rows()
        if self._positions and (has_arrived or self._counters.steps.bit_count() == 1):
            length = self._position_pairs / self._positions
            if not math.isclose(length, self._described_length, rel_tol=0.01):
                self._describe(length)

    def end(self, error: BaseException | None) -> None:
        self.__exit__(None, error, None)

    def __reduce__(self) -> tuple[Any, ...]:
        counters = [self.token_counter, self.sample_counter]
        for index, counter in enumerate(counters if self.running else ()):
            try:  # a copy for a loader's worker must not fail over a lambda
                pickle.dumps(counter)
            except Exception:
                counters[index] = None
        return _unstarted, (self._user_settings, *counters)

    def _close_session(self, outcome: Any) -> None:
        self._clear_step()
        super()._close_session(outcome)

    def _clear_step(self) -> None:
        self._step_tokens: Any = None
        self._step_samples: Any = None
        self._step_loss = 0.0
        self._step_losses = 0

    def _add_tokens(self, batch: Any, tokens: Any, copies: int) -> None:
        shape, positions = token_shape(batch), packed_positions(batch)
        if positions is None and shape:
            self.add_rows(math.prod(shape[:-1]), shape[-1])
        elif shape and (self._counters.steps + 1).bit_count() == 1:  # at steps 1, 2, 4, 8, ...
            self._packed.append((math.prod(shape), Deferred(positions)))
        if tokens is None and batch is not None and self.token_counter:
            tokens = self.token_counter(batch)
        elif tokens is None and shape:
            tokens = math.prod(shape)
        if tokens is not None:
            tokens = tokens if copies == 1 else tokens * copies
            self._step_tokens = tokens if self._step_tokens is None else self._step_tokens + tokens

    def _add_packed_rows(self) -> bool:
        """Tokens whose mean position is p are in documents of length 2p + 1, on average."""
        if self._packed[-1][1].result() is None:
            return False
        while self._packed:
            tokens, position = self._packed.pop()
            self._positions += tokens
            self._position_pairs += tokens * (2 * (position.result() or 0.0) + 1)
        return True

    def _add_samples(self, batch: Any, samples: Any, copies: int) -> None:
        positions = None if self.sample_counter else packed_positions(batch)
        if samples is None and positions is not None:
            samples = (positions == 1).sum()  # padding has position 0 too
            copies *= self.sequence_parts  # only one part has a document's beginning
        if samples is None and batch is not None:
            samples = (self.sample_counter or sample_count)(batch)
        if samples is not None:
            if copies != self.sequence_parts:
                samples = samples * copies / self.sequence_parts
            before = self._step_samples
            self._step_samples = samples if before is None else before + samples

    def _describe(self, seq_len: float) -> None:
        if self._described_by_user:
            return
        self._described_length = seq_len
        found = model_workload(self._model, seq_len, self._model_parts, self.saves_frozen)
        workload = found or Workload()
        with self.guard("Describing the model"):
            self._set_workload(workload.flops_per_token, workload.parameters, workload.saved_share)


def _at_the_rate_of(done: Saved | JobState, step: int) -> dict[str, Any]:
    """The state's counts at another step."""
    tokens, samples = (step * count / (done.steps or 1) for count in (done.tokens, done.samples))
    return {"steps": step, "tokens": tokens, "samples": samples}


def with_flags(args: Namespace, settings: dict[str, Any]) -> dict[str, Any]:
    """Keywords for a constructor. A bad flag is reported under the flag's name."""
    keywords = {name: value for name, value in settings.items() if name not in _COUNTERS}
    resolved = resolve_settings(keywords, given_arguments(args), check=check_carbon_settings)
    return {**settings, **resolved.given}


def _unstarted(
    given: dict[str, Any],
    count_tokens: BatchCounter | None,
    count_samples: BatchCounter | None = None,
) -> TrainerMonitor:
    """Pickles name this function, so it must keep its name and module."""
    monitor = TrainerMonitor.__new__(TrainerMonitor)
    monitor._prepare(Settings.parse(given))
    monitor.token_counter, monitor.sample_counter = count_tokens, count_samples
    return monitor
