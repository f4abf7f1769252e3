"""Every metric that greentrain exports. docs/reference/metrics.md is generated from this file."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

Level = Literal["run", "node", "gpu"]
IDENTITY: dict[Level, tuple[str, ...]] = {
    "run": ("run_id",),
    "node": ("run_id", "node"),
    "gpu": ("run_id", "node", "gpu", "uuid"),
}


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    help: str
    level: Level
    topic: str
    labels: tuple[str, ...]  # beyond those of its level
    live: bool  # says what is happening now, so it is withdrawn when the run ends or goes quiet

    @property
    def is_counter(self) -> bool:
        return self.name.endswith("_total")

    @property
    def label_names(self) -> tuple[str, ...]:
        return IDENTITY[self.level] + self.labels


# A metric, its labels after the run's and node's, and a value, which is None if unknown.
Values = Iterator[tuple[Metric, tuple[str, ...], float | None]]
METRICS: list[Metric] = []


def _declare(
    topic: str, level: Level, name: str, help: str, *labels: str, live: bool = False
) -> Metric:
    METRICS.append(Metric(f"greentrain_{name}", help, level, topic, labels, live))
    return METRICS[-1]


_run = partial(_declare, "The run", "run")
RUN_INFO = _run(
    "run_info",
    "Always 1. Describes the run. The account is the one that the scheduler charges.",
    *("name", "project", "user", "account", "scope", "job_id", "version"),
)
RUN_STATUS = _run("run_status", "1 for the status that the run last reported, else 0.", "status")
RUN_METHOD = _run(
    "run_method_info", "Always 1. How the energy of each part is obtained.", "part", "method"
)
RUN_UPDATED = _run("run_updated_timestamp_seconds", "When the run's figures were last updated.")
RUN_STARTED = _run("run_start_timestamp_seconds", "When the first attempt began.")
RUN_ATTEMPT = _run("run_attempt", "1 at first, and one more with each resume.")
RUN_NODES = _run("run_nodes", "Nodes of this attempt.")
RUN_SILENT = _run("run_silent_nodes", "Nodes charged at their last known power.", live=True)
RUN_GPUS = _run("run_gpus", "Devices of this attempt, as torch counts them.")

_spent = partial(_declare, "Energy and carbon", "run")
RUN_GPU_JOULES = _spent("run_gpu_energy_joules_total", "Energy of the GPUs.")
RUN_HOST_JOULES = _spent("run_host_energy_joules_total", "Energy of the hosts, without GPUs.")
RUN_IT_JOULES = _spent("run_it_energy_joules_total", "Energy of GPUs and hosts.")
RUN_FACILITY_JOULES = _spent("run_facility_energy_joules_total", "IT energy times PUE.")
RUN_GRAMS = _spent("run_emissions_grams_total", "Operational CO2e of the facility energy.")
RUN_CARRIED_JOULES = _spent(
    "run_carried_energy_joules",
    "Facility energy of the runs that a checkpoint came from. Not in the counters.",
)
RUN_SECONDS = _spent("run_duration_seconds_total", "Time spent running, without queueing.")
RUN_NODE_SECONDS = _spent("run_node_seconds_total", "Running time, summed over nodes.")
RUN_GPU_SECONDS = _spent("run_gpu_seconds_total", "Running time, summed over devices.")
RUN_COST = _spent("run_cost_total", "Money spent, where a price is set.", "currency")
RUN_WATTS = _spent("run_it_power_watts", "Power of GPUs and hosts.", live=True)
RUN_GPU_WATTS = _spent("run_gpu_power_watts", "Power of the GPUs.", live=True)
RUN_PUE = _spent("run_pue_ratio", "The facility's power usage effectiveness.")
RUN_INTENSITY = _spent(
    "run_carbon_intensity_grams_per_joule",
    "The grid intensity in force. Times 3.6e6 gives g/kWh.",
    live=True,
)

_work = partial(_declare, "Work", "run")
RUN_STEPS = _work("run_steps", "Optimizer steps done. An older checkpoint sets it back.")
RUN_TOKENS = _work("run_tokens", "Tokens done. An older checkpoint sets it back.")
RUN_SAMPLES = _work(
    "run_samples", "Samples done, such as images. An older checkpoint sets it back."
)
RUN_PLANNED_STEPS = _work("run_planned_steps", "The total_steps setting.")
RUN_PLANNED_TOKENS = _work("run_planned_tokens", "The total_tokens setting.")
RUN_PROGRESS = _work("run_progress_ratio", "The share of the planned work that is done.")
RUN_STEP_SECONDS = _work("run_step_duration_seconds", "Time of a recent step.", live=True)
RUN_STEP_JOULES = _work(
    "run_step_energy_joules", "Energy of a recent step, in the run's scope.", live=True
)
RUN_TOKEN_JOULES = _work(
    "run_token_energy_joules", "Energy of a recent token, in the run's scope.", live=True
)
RUN_TOKEN_RATE = _work("run_tokens_per_second", "Recent throughput.", live=True)
RUN_SAMPLE_JOULES = _work(
    "run_sample_energy_joules", "Energy of a recent sample, in the run's scope.", live=True
)
RUN_SAMPLE_RATE = _work("run_samples_per_second", "Recent throughput in samples.", live=True)
RUN_LOSS = _work("run_loss", "The training loss of the latest steps, over the ranks that have one.")
RUN_EVAL_LOSS = _work("run_eval_loss", "The held-out loss in this attempt's latest evaluation.")
RUN_BAD_LOSSES = _work(
    "run_nonfinite_losses", "Sampled losses of this attempt that were not finite."
)
RUN_MFU = _work(
    "run_mfu_ratio",
    "Model FLOPs as a share of the GPUs' peak; that of bf16 if the precision is unknown.",
    live=True,
)

_stalls = partial(_declare, "Stalls", "run")
RUN_STALLED = _stalls("run_stalled", "1 while the job has stopped stepping, else 0.", live=True)
RUN_STALL_SECONDS = _stalls(
    "run_stall_duration_seconds", "How long the present stall has lasted, or 0.", live=True
)
RUN_STALLED_JOULES = _stalls(
    "run_stalled_energy_joules", "Energy of this attempt's stalls so far, in the run's scope."
)

_control = partial(_declare, "Control", "run")
RUN_LEVEL = _control(
    "run_lever_level_ratio", "The cap or clock ceiling over the value found.", "kind", live=True
)
RUN_PRECISION = _control(
    "run_precision", "1 for the precision in use, else 0.", "precision", live=True
)
RUN_ACTIONS = _control("run_actions_total", "Changes that took effect.", "kind")
RUN_ACTION_TIME = _control(
    "run_last_action_timestamp_seconds", "When a recent action last took effect.", "kind"
)
RUN_ACTION_STEP = _control("run_last_action_step", "The step of that action.", "kind")
RUN_DEADLINE = _control("run_deadline_timestamp_seconds", "The deadline setting.")

_budget = partial(_declare, "Budget and forecast", "run")
BUDGET_USED = _budget("budget_used_ratio", "Spent over the limit.", "dimension")
BUDGET_FORECAST = _budget(
    "budget_forecast_ratio",
    "What all the work would cost, over the limit.",
    "dimension",
    "bound",
    live=True,
)
FORECAST_FITS = _budget("forecast_fits", "1 if all the work fits every budget.", live=True)
FORECAST_END = _budget(
    "forecast_end_timestamp_seconds", "When all the work would be done.", "bound", live=True
)
FORECAST_UNCONTROLLED = _budget(
    "forecast_uncontrolled_joules", "Energy of all the work, were nothing changed.", live=True
)
_DIMENSIONS = {
    "joules": "energy",
    "grams": "CO2e",
    "node_seconds": "node time",
    "gpu_seconds": "GPU time",
    "cost": "money",
}
BUDGET_LIMIT = {
    key: _budget(f"budget_limit_{key}", f"The budget of {what}.")
    for key, what in _DIMENSIONS.items()
}
BUDGET_SPENT = {
    key: _budget(f"budget_spent_{key}_total", f"The {what} counted against that budget.")
    for key, what in _DIMENSIONS.items()
}
FORECAST = {
    key: _budget(f"forecast_{key}", f"The {what} that all the work would take.", "bound", live=True)
    for key, what in _DIMENSIONS.items()
}

_allowance = partial(_declare, "The run's allowance", "run")
# A new month or a new budget begins new series, so that a ratio's growth is always spending.
TERMS = ("allowance", "month", "dimension", "budget")
ALLOWANCE_UPDATED = _allowance(
    "allowance_updated_timestamp_seconds", "When this run last read the allowance.", *TERMS
)
ALLOWANCE_USED = _allowance("allowance_used_ratio", "Spent by all runs, over the limit.", *TERMS)
ALLOWANCE_RESERVED = _allowance(
    "allowance_reserved_ratio", "Held by all live runs and not yet spent, over the limit.", *TERMS
)
ALLOWANCE_LIMIT = {
    key: _allowance(f"allowance_limit_{key}", f"The allowance of {what}.", *TERMS)
    for key, what in _DIMENSIONS.items()
}
ALLOWANCE_MONTH_END = _allowance(
    "allowance_month_end_timestamp_seconds", "When a monthly allowance begins anew.", *TERMS
)
ALLOWANCE_REACHABLE = _allowance(
    "allowance_reachable", "1 while this run can reach the folder, else 0.", "allowance", live=True
)

_node = partial(_declare, "Each node", "node")
NODE_UPDATED = _node("node_updated_timestamp_seconds", "When the node's figures were last updated.")
NODE_RUNNING = _node("node_running", "1 until the node's agent reports the run's end.")
NODE_GPU_JOULES = _node("node_gpu_energy_joules_total", "Energy of the job's GPUs on the node.")
NODE_HOST_JOULES = _node("node_host_energy_joules_total", "The job's part of the host's energy.")
NODE_GPU_WATTS = _node("node_gpu_power_watts", "Power of the job's GPUs on the node.", live=True)
NODE_HOST_WATTS = _node("node_host_power_watts", "The job's part of the host's power.", live=True)
NODE_CAP_WATTS = _node("node_gpu_power_cap_watts", "The sum of those GPUs' caps.", live=True)
NODE_FOUND_WATTS = _node(
    "node_gpu_found_power_cap_watts", "The sum of their caps as they were found.", live=True
)
NODE_LOWERED = _node("node_lowered_gpus", "GPUs whose cap was last read below the value found.")
NODE_THROTTLED = _node("node_throttled_gpus", "GPUs held back for a reason.", "reason", live=True)
NODE_STEP_SECONDS = _node("node_step_duration_seconds", "Time of the latest step.", live=True)
NODE_IN_PHASE = _node("node_in_phase", "1 inside a named phase, such as eval.", live=True)
# These let a graph show the spread of thousands of GPUs without reading a series of each.
NODE_SPREAD = {
    field: _node(f"node_per_gpu_{name}", f"The {what} of the node's GPUs.", "stat", live=True)
    for field, name, what in (
        ("watts", "power_watts", "lowest, mean and highest power"),
        ("clock_hertz", "clock_hertz", "lowest, mean and highest clock"),
        ("temperature_celsius", "temperature_celsius", "lowest, mean and highest temperature"),
        ("utilization_ratio", "utilization_ratio", "lowest, mean and highest utilisation"),
    )
}

_gpu = partial(_declare, "Each GPU", "gpu")
GPU_INFO = _gpu("gpu_info", "Always 1. Describes the GPU.", "model", "source", "method", "pci")
GPU_JOULES = _gpu("gpu_energy_joules_total", "Energy of the GPU.")
GPU_WATTS = _gpu("gpu_power_watts", "Power drawn.", live=True)
GPU_CAP = _gpu("gpu_power_cap_watts", "The cap, as read back.", live=True)
GPU_FOUND_CAP = _gpu("gpu_found_power_cap_watts", "The cap as it was found.", live=True)
GPU_CLOCK = _gpu("gpu_clock_hertz", "The core clock.", live=True)
GPU_MEMORY_CLOCK = _gpu("gpu_memory_clock_hertz", "The memory clock.", live=True)
GPU_TEMPERATURE = _gpu("gpu_temperature_celsius", "Temperature.", live=True)
GPU_UTILIZATION = _gpu("gpu_utilization_ratio", "The share of time it was busy.", live=True)
GPU_THROTTLED = _gpu("gpu_throttled", "1, only while held back for a reason.", "reason", live=True)

_health = partial(_declare, "greentrain's own health", "node")
FAULTS = _health("agent_faults_total", "Warnings in this attempt, logged or not.", "fault")
RESTARTS = _health("agent_restarts_total", "Restarts of the node's agent in this attempt.")
FAILED_READS = _health("agent_failed_reads_total", "Sensor reads that failed in this attempt.")
FILLED_JOULES = _health(
    "agent_filled_energy_joules_total",
    "Energy charged at the last known power, for silent sensors, in this attempt.",
)
AGENT_CPU = _health("agent_cpu_seconds_total", "The agent's CPU time.", live=True)
AGENT_MEMORY = _health("agent_resident_memory_bytes", "The agent's memory.", live=True)
