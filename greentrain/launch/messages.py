"""What `greentrain run` says about the command's work."""

from __future__ import annotations

from pathlib import Path

from greentrain.launch.options import Options

NOTHING_SAVED = "stopped, nothing saved"


def started_in_vain(run_dir: Path) -> str:
    return (
        "The checkpoint's budget was already used up, so the command started for nothing. Pass "
        f"--run-dir {run_dir} to have that checked before it starts."
    )


def unprotected(seen: str, options: Options) -> str:
    return (
        f"So far, a stop would save nothing: {seen}, and the command does not handle "
        f"{options.stop_signal.name}. Make it save on that signal, or add a Monitor to it."
    )


def saved(folder: Path, run_dir: Path) -> str:
    files = sorted(folder.glob("state*.pt"))
    where = f"{len(files)} files, {folder}/state*.pt; each process loads its own"
    path = files[0] if files else folder / "state.pt"
    return (
        f"The training state was saved in {where if len(files) > 1 else path}. "
        f"To go on, with --run-dir {run_dir}:\n"
        f"  state = torch.load({str(path)!r}, weights_only=False)\n"
        '  model.load_state_dict(state["models"][0])\n'
        '  optimizer.load_state_dict(state["optimizers"][0])'
    )


def overrun(options: Options, signalled: bool) -> str:
    if options.kill_at_budget:
        return "The budget is spent and the command has not ended, so it is killed."
    if signalled:
        return (
            f"The budget is spent, but the command still runs after {options.stop_signal.name}."
            " Next time raise --grace, choose another --stop-signal, or pass --kill-at-budget."
        )
    return (
        "The budget is spent. The command may be saving its work, so it is stopped only if it "
        "begins another step. Next time raise --grace, or pass --kill-at-budget."
    )
