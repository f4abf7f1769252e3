"""The job's share of a node without its GPUs: the measured parts, and a figure for the rest."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from greentrain.core.energy import OVERHEAD_SOURCE, Meter, MeterState
from greentrain.core.processes import can_inspect
from greentrain.core.servers import (
    DESKTOP,
    LAPTOP,
    PCIE_SERVER,
    Server,
    describe_node,
    site_with,
    usual_server,
)
from greentrain.hardware.interface import NoticeQueue
from greentrain.hardware.job_processes import JobProcesses
from greentrain.hardware.metering import host_meters
from greentrain.hardware.metering.rest_of_node import (
    LEAST_OVERHEAD,
    Counts,
    HostTotal,
    MeteredHost,
    rest_of_node,
)
from greentrain.hardware.selection.job_gpus import JobGpus
from greentrain.hardware.sensor import Sensor, attempt
from greentrain.hardware.sources.acpi import PowerMeter
from greentrain.hardware.sources.estimate import CpuEstimate, MemoryEstimate
from greentrain.hardware.sysfs import optional_text, sys_path
from greentrain.settings import Settings

REST = Sensor("rest", "Rest of the node", "node", "estimate")
DEAD_SECONDS = 1.0  # a CPU's counter moves about every millisecond
_NOTE = "fans, switch chips, network cards, installed memory and supply losses"
_BOARD = "firmware/devicetree/base/model"  # names a Jetson, whose GPU no driver may show
# SMBIOS chassis types.
_PORTABLE = {"8", "9", "10", "14", "30", "31", "32"}
_ON_A_DESK = {"3", "4", "5", "6", "7", "13", "15", "16", "35", "36"}
_IN_A_RACK = {"17", "23", "25", "28", "29"}
_BARE_SERVER = Server(1, 10, 250, "a usual server")


def machine_by_chassis() -> Server | None:
    """The least that a machine in this kind of case draws. None for a virtual machine."""
    names = ("class/dmi/id/chassis_type", "class/dmi/id/product_name", _BOARD)
    kind, product, board = (optional_text(sys_path(name)) for name in names)
    if usual_server(board) is LAPTOP:
        return LAPTOP
    if "virtual" in product.lower():  # Hyper-V calls itself a desktop
        return None
    kinds = ((_PORTABLE, LAPTOP), (_ON_A_DESK, DESKTOP.with_gpus(1)), (_IN_A_RACK, _BARE_SERVER))
    return next((server for types, server in kinds if kind in types), None)


class Host:
    """Picks the host's sensors, and owns the total for the rest of the node."""

    def __init__(
        self,
        settings: Settings,
        offered: Sequence[Sensor],
        selection: JobGpus,
        share: host_meters.HostShare,
        job: JobProcesses,
        notices: NoticeQueue,
    ) -> None:
        self._settings, self._selection, self._notices = settings, selection, notices
        self._chassis = machine_by_chassis()
        self._site = None
        if settings.site:
            from greentrain.sites import load_site

            self._site = attempt(partial(load_site, settings.site))
        self._watts, self._ratio, self._source = 0.0, share.ratio, ""
        self.update(share)
        meters = [sensor for sensor in offered if isinstance(sensor, PowerMeter)]
        others = [sensor for sensor in offered if sensor not in meters]
        self.sensors = host_meters.host_sensors(others, selection, share)
        self.has_rest = not any(sensor.covers == "node" for sensor in self.sensors)
        self._meter = meters[0] if meters and self.has_rest else None
        self._metered = MeteredHost(self._meter.average_seconds if self._meter else 0.0)
        self._rest_joules, self._is_metered = 0.0, False
        self._spare: Sensor | None = None  # in case the CPUs' counters stand still
        is_known = settings.host_watts is not None or (self._meter and self._watts)
        if self.has_rest and not is_known and can_inspect():
            self._add_estimates(job, share)

    @property
    def is_counted(self) -> bool:
        return bool(self.sensors or self._meter or self._source)

    @property
    def unlisted(self) -> list[Sensor]:
        """Sensors that are read but not listed among the job's meters."""
        gpus = self._selection.gpus if self._meter else []
        return list(filter(None, (self._meter, self._spare, *gpus)))

    @property
    def meter(self) -> Meter:
        if self._meter and self._is_metered:
            how, source = "the server's own meter less the GPUs", self._meter.source
        elif self._metered.measured_seconds:
            how, source = "estimated, but for a while by the server's own meter", REST.source
        elif self._source:
            how = f"{self._watts:,.0f} W for the job's share of the host, from {self._source}"
            source = REST.source
        else:
            how, source = f"{LEAST_OVERHEAD:.0%} on top of the CPU and memory", OVERHEAD_SOURCE
        if self._meter and not self._metered.measured_seconds:
            how += ", while the server's own meter gives no figure"
        note = f"{_NOTE}; {how}"
        return Meter(REST.id, REST.name, REST.covers, source, share=self._ratio, note=note)

    def update(self, share: host_meters.HostShare) -> None:
        """The new share counts from the start. A total that would fall stands still instead."""
        server, ratio = self._describe(share)
        if server:
            self._watts, self._ratio, self._source = server.host_watts * ratio, ratio, server.source

    def replace_dead_counters(self, seconds: float, states: Mapping[Sensor, MeterState]) -> bool:
        """Whether an estimate has just taken the place of CPU counters that never moved."""
        if self._spare is None or seconds < DEAD_SECONDS:
            return False
        spare, self._spare = self._spare, None
        if any(states[sensor].joules for sensor in self.sensors if sensor.covers == "cpu"):
            return False
        self.sensors.append(spare)
        return True

    def rest(
        self, seconds: float, parts: Sequence[MeterState], read: Callable[[Sensor], MeterState]
    ) -> MeterState:
        """`read` gives a sensor's total, whoever it belongs to."""
        is_given = self._settings.host_watts is not None
        total = HostTotal(self._watts * seconds, self._watts, 0.0 if is_given else LEAST_OVERHEAD)
        if self._meter:
            total = self._by_the_meter(self._meter, total, seconds, read)
        state = rest_of_node(total, parts, self._rest_joules)
        self._rest_joules, self._is_metered = state.joules or 0.0, state.method != "estimated"
        return state

    def _by_the_meter(
        self,
        meter: PowerMeter,
        estimate: HostTotal,
        seconds: float,
        read: Callable[[Sensor], MeterState],
    ) -> HostTotal:
        metered, ratio = self._metered, self._ratio
        node, *gpus = states = [read(sensor) for sensor in (meter, *self._selection.gpus)]
        counts = None
        if all(s.joules is not None for s in states) and host_meters.sees_all(self._selection.gpus):
            gpu_joules = sum(gpu.joules or 0.0 for gpu in gpus)
            guessed = sum(state.filled_joules for state in states)
            counts = Counts(node.joules or 0.0, gpu_joules, guessed, meter.reading_watts)
        joules = metered.advance(seconds, counts, self._watts / ratio)
        if metered.distrust:
            text = f"The server's power meter is not believed, since {metered.distrust}."
            self._notices.add("power-meter", f"{text} The host is estimated.", warning=False)
        measured = min(1.0, metered.measured_seconds / seconds) if seconds else 0.0
        return HostTotal(
            joules * ratio,
            metered.watts(self._watts / ratio) * ratio,
            estimate.least_overhead * (1 - measured),
            measured,
            (node.joules or 0.0) * ratio,
        )

    def _describe(self, share: host_meters.HostShare) -> tuple[Server | None, float]:
        """The node, and the job's part of it."""
        selection, site, given = self._selection, self._site, self._settings.host_watts
        gpus = list(selection.held) or (selection.gpus if share.basis == "GPUs" else [])
        if not gpus:
            # A site's figure is for its GPU nodes, which a job that uses no GPU may not be on.
            server = self._chassis
            if given is not None or (site and site.host_watts is not None and not site.gpu):
                server = describe_node(_BARE_SERVER, site, given)
            return server, share.ratio
        name, is_simulated = gpus[0].name, gpus[0].kind == "simulated"
        usual = usual_server(name)
        count = len(gpus) if is_simulated else host_meters.devices_on_node(selection, gpus[0])
        chassis = None if is_simulated else self._chassis  # a simulation is the same anywhere
        if chassis and chassis is not _BARE_SERVER:
            # Many servers' firmware claims to be a desktop, so believe it only for PCIe cards.
            usual = chassis if usual in (DESKTOP, PCIE_SERVER) else usual
        elif chassis and usual.with_gpus(count).host_watts < chassis.host_watts:
            usual = replace(chassis, gpus_per_node=count)
        server = describe_node(usual, site_with(site, name), given, count)
        return server, 1.0 if is_simulated else share.ratio

    def _add_estimates(self, job: JobProcesses, share: host_meters.HostShare) -> None:
        if host_meters.gpus_hold_cpus(self._selection, share):
            return
        covered = {sensor.covers for sensor in self.sensors}
        if "cpu" not in covered:
            self.sensors.insert(0, CpuEstimate(job, share.ratio))
        elif not self._watts:  # otherwise the rest of the node covers what they miss
            self._spare = CpuEstimate(job, share.ratio)
        if "memory" not in covered:
            self.sensors.append(MemoryEstimate(job))
