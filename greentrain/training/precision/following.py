"""Tells the lead which precisions this rank offers, and switches to the one that was agreed."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, Protocol

from greentrain.agent.ipc.protocol import RankState
from greentrain.training.precision import PrecisionSwitch


class Reporter(Protocol):
    """What this module needs of a Session."""

    state: RankState

    def update(self, **changes: Any) -> None: ...
    def announce(self, **changes: Any) -> None: ...
    def notice(self, key: str, text: str) -> None: ...
    def guard(self, part: str) -> AbstractContextManager[None]: ...
    def inspect_again(self) -> None: ...
    def wait_for_record(self) -> bool: ...


def check_fp8(switch: PrecisionSwitch, session: Reporter) -> None:
    """After the start or a new model: say now, not after a step, if FP8 cannot be used."""
    session.inspect_again()
    with session.guard("Preparing FP8"):
        before = session.state.notices
        if reason := switch.fp8_refusal(started=False):
            _say_refused(session, "fp8", reason)
        if session.state.notices != before:
            session.wait_for_record()


def offer(switch: PrecisionSwitch, session: Reporter) -> None:
    offered, refusals = switch.offer()
    # The first step shows whether the model already runs under autocast.
    session.update(precisions=offered, precision=switch.current or offered[0])
    for name, reason in refusals.items():
        _say_refused(session, name, reason)


def follow(switch: PrecisionSwitch, session: Reporter, ordered: str | None, step: int) -> None:
    offered = session.state.precisions
    wanted = ordered if ordered in offered else next(iter(offered), None)
    if wanted is not None and wanted != session.state.precision:
        session.inspect_again()
        switch.switch(wanted, offered)
        session.announce(precision=wanted, precision_step=step)


def _say_refused(session: Reporter, name: str, reason: str) -> None:
    session.notice(f"no-{name}", f"Precision will not be changed to {name}: {reason}.")
