"""The time of one optimizer step, on the GPU that has the most to do."""

from __future__ import annotations

import math
from dataclasses import dataclass

from greentrain.planning.model.layout import ParallelLayout, TrainingJob

FP32_SHARE = 0.85  # assumed: without tensor cores, the units are easy to keep fed
LINK_HOP_SECONDS = 2e-6
OPTIMIZER_BYTES = 32  # Adam reads and writes all 16 bytes of a parameter


@dataclass(frozen=True)
class StepTime:
    """Seconds. Of the traffic, only the part that computing does not hide."""

    compute: float
    tensor_traffic: float
    pipeline_traffic: float
    bubble: float
    data_traffic: float

    @property
    def seconds(self) -> float:
        traffic = self.tensor_traffic + self.pipeline_traffic + self.data_traffic
        return self.compute + self.bubble + traffic

    def shares(self) -> dict[str, float]:
        return {name: seconds / self.seconds for name, seconds in vars(self).items()}


def step_time(job: TrainingJob, layout: ParallelLayout) -> StepTime:
    parts = _StepParts(job, layout)
    compute, tensor, sends = parts.compute_seconds(), parts.tensor_seconds(), parts.send_seconds()
    busy = compute + tensor + sends
    each, last = parts.data_seconds()

    def exposed(traffic: float, cover: float) -> float:
        return traffic - job.constants.overlap * min(traffic, cover)

    # Gradients exist only from the backward pass on, and a pipeline reduces them after its flush.
    if each or layout.pp == 1:
        last = exposed(last, busy if each else busy * 2 / 3)
    return StepTime(
        parts.microbatches * compute + parts.optimizer_seconds(),
        parts.microbatches * tensor,
        parts.microbatches * sends,
        busy * (layout.pp - 1) / layout.interleave,
        (parts.microbatches - 1) * exposed(each, busy) + last,
    )


class _StepParts:
    """The seconds of each part on one GPU. They are per microbatch, unless a method says not."""

    def __init__(self, job: TrainingJob, layout: ParallelLayout) -> None:
        self.job, self.layout, self.constants = job, layout, job.constants
        self.microbatches = layout.microbatches(job)
        self.tokens = job.step_tokens / layout.dp / self.microbatches
        self.layers = layout.stage_layers(job.shape)
        self.activation_bytes = self.tokens * job.shape.hidden * job.value_bytes
        # Bytes per second: of a GPU's memory, of its links inside a node, and of a node's network.
        self.memory = job.gpu.memory_gb_per_second * 1e9
        self.link = job.gpu.link_gb_per_second * 1e9 * job.constants.link
        self.network = job.server.network_gbit_per_second * 1e9 / 8 * job.constants.network

    def compute_seconds(self) -> float:
        """Forward and backward."""
        shape, layout, constants = self.job.shape, self.layout, self.constants
        matmul_rate, attention_rate = self._rates()
        matmul_rate /= 1 + constants.half_width * layout.tp / shape.hidden
        matmul_rate /= 1 + constants.half_tokens / self.tokens
        value_seconds = self.job.value_bytes / self.memory
        passes = 4 if layout.recompute else 3
        layers = passes * (
            2 * shape.body_parameters / matmul_rate
            + constants.activation_passes / 3 * shape.layers * shape.hidden * value_seconds
        )
        # Fused attention works out its scores again in the backward pass: half a forward pass more.
        layers += (passes + 0.5) * shape.attention_flops / attention_rate
        logits = constants.logit_passes * value_seconds / shape.hidden
        head = shape.head_parameters * (6 / matmul_rate + logits)
        return self.tokens * (layers * self.layers / shape.layers + head) / layout.tp

    def optimizer_seconds(self) -> float:
        """Once a step."""
        shards = 1 if self.layout.sharding == "none" else self.layout.dp
        return self.layout.stage_parameters(self.job.shape) / shards * OPTIMIZER_BYTES / self.memory

    def tensor_seconds(self) -> float:
        """Two all-reduces per layer and pass, each a scatter and a gather. None is hidden."""
        gathers = 2 * 2 * (3 if self.layout.recompute else 2) * self.layers
        return gathers * self._gather_seconds(self.activation_bytes, self.layout.tp, stride=1)

    def send_seconds(self) -> float:
        """Each chunk passes an activation on and a gradient back, split over the tensor ranks."""
        layout, per_node = self.layout, self.job.server.gpus_per_node
        if layout.pp == 1:
            return 0.0
        sends, size = 2 * layout.interleave, self.activation_bytes / layout.tp
        # Ranks count up by tensor, replica, then stage, so on several nodes some stages lie apart.
        if self.job.gpus <= per_node:
            return sends * (LINK_HOP_SECONDS + size / self.link)
        return sends * (self.constants.hop_seconds + size / (self.network / per_node))

    def data_seconds(self) -> tuple[float, float]:
        """Traffic between replicas with each microbatch, and with the step's last one."""
        layout = self.layout
        size = layout.stage_parameters(self.job.shape) / self.layers * self.job.value_bytes
        once = self.layers * self._gather_seconds(size, layout.dp, stride=layout.tp)
        if layout.sharding == "zero3":  # gather weights for each pass, and scatter gradients
            return 3 * once, 3 * once
        return (once if layout.sharding == "zero2" else 0.0), 2 * once

    def _rates(self) -> tuple[float, float]:
        """FLOP/s of wide matrix products, and of attention."""
        gpu, precision = self.job.gpu, self.job.precision
        peak = gpu.peak_flops(precision)
        assert peak is not None
        matmul, attention = self.constants.kernel_shares(gpu)
        if precision == "fp32":
            return peak * FP32_SHARE, peak * FP32_SHARE * attention / matmul
        if precision == "fp8":  # attention stays in 16 bits, whose peak is half
            return peak * matmul * self.constants.fp8, peak / 2 * attention
        return peak * matmul, peak * attention

    def _gather_seconds(self, size: float, ranks: int, stride: int) -> float:
        """An all-gather or reduce-scatter of `size` bytes among GPUs that lie `stride` apart."""
        constants, per_node = self.constants, self.job.server.gpus_per_node
        moved = size * (ranks - 1) / ranks
        if ranks == 1 or ranks * stride <= per_node:
            return (ranks - 1) * LINK_HOP_SECONDS + moved / self.link
        ranks_per_node = max(1.0, per_node / stride)
        newer = self.job.server.network_gbit_per_second >= 400 * per_node
        island_nodes = constants.island_nodes_400g if newer else constants.island_nodes
        far = 1 / (1 + (island_nodes * per_node / (ranks * stride)) ** 2)
        # A ring drives the NICs of all its GPUs in a node, but only one outside its island.
        nics = 1 / ((1 - far) / ranks_per_node + far)
        hops = math.log2(max(2.0, ranks / ranks_per_node))
        return hops * constants.hop_seconds + moved / min(self.link, nics * self.network / per_node)
