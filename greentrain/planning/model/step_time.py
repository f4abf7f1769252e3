"""The time of one optimizer step, on the GPU that has the most to do."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass

from greentrain.planning.model.constants import Constants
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
        parts = zip(self.__dataclass_fields__, astuple(self), strict=True)
        return {name: seconds / self.seconds for name, seconds in parts}


def step_time(job: TrainingJob, layout: ParallelLayout, constants: Constants) -> StepTime:
    microbatches = layout.microbatches(job)
    tokens = job.step_tokens / layout.dp / microbatches
    compute = _compute_seconds(job, layout, constants, tokens)
    tensor = _tensor_seconds(job, layout, constants, tokens)
    sends = _send_seconds(job, layout, constants, tokens)
    busy = compute + tensor + sends
    each, last = _data_seconds(job, layout, constants)
    exposed = (microbatches - 1) * _exposed(each, busy, constants)
    # Gradients exist only from the backward pass on, and a pipeline reduces them after its flush.
    cover = busy if each else busy * 2 / 3
    exposed += last if layout.pp > 1 and not each else _exposed(last, cover, constants)
    return StepTime(
        microbatches * compute + _optimizer_seconds(job, layout),
        microbatches * tensor,
        microbatches * sends,
        busy * (layout.pp - 1) / layout.interleave,
        exposed,
    )


def _exposed(traffic: float, cover: float, constants: Constants) -> float:
    return traffic - constants.overlap * min(traffic, cover)


def _rates(job: TrainingJob, constants: Constants) -> tuple[float, float]:
    """FLOP/s of wide matrix products, and of attention."""
    gpu = job.gpu
    peak = gpu.peak_flops(job.precision)
    assert peak is not None
    matmul, attention = constants.kernel_shares(gpu)
    if job.precision == "fp32":
        return peak * FP32_SHARE, peak * FP32_SHARE * attention / matmul
    if job.precision == "fp8":  # attention stays in 16 bits, whose peak is half
        return peak * matmul * constants.fp8, peak / 2 * attention
    return peak * matmul, peak * attention


def _compute_seconds(
    job: TrainingJob, layout: ParallelLayout, constants: Constants, tokens: float
) -> float:
    """One microbatch, forward and backward, on one GPU."""
    shape = job.shape
    matmul_rate, attention_rate = _rates(job, constants)
    matmul_rate /= 1 + constants.half_width * layout.tp / shape.hidden
    matmul_rate /= 1 + constants.half_tokens / tokens
    value_seconds = job.value_bytes / (job.gpu.memory_gb_per_second * 1e9)
    passes = 4 if layout.recompute else 3
    layers = passes * (
        2 * shape.body_parameters / matmul_rate
        + constants.activation_passes / 3 * shape.layers * shape.hidden * value_seconds
    )
    # Fused attention works out its scores again in the backward pass: half a forward pass more.
    layers += (passes + 0.5) * shape.attention_flops / attention_rate
    head = shape.head_parameters * (
        6 / matmul_rate + constants.logit_passes * value_seconds / shape.hidden
    )
    return tokens * (layers * layout.stage_layers(shape) / shape.layers + head) / layout.tp


def _optimizer_seconds(job: TrainingJob, layout: ParallelLayout) -> float:
    owned = layout.stage_parameters(job.shape) / (1 if layout.sharding == "none" else layout.dp)
    return owned * OPTIMIZER_BYTES / (job.gpu.memory_gb_per_second * 1e9)


def _tensor_seconds(
    job: TrainingJob, layout: ParallelLayout, constants: Constants, tokens: float
) -> float:
    """Two all-reduces per layer and pass, each a scatter and a gather. Computing waits for them."""
    gathers = 2 * 2 * (3 if layout.recompute else 2) * layout.stage_layers(job.shape)
    size = tokens * job.shape.hidden * job.value_bytes
    return gathers * _gather_seconds(job, constants, size, ranks=layout.tp, stride=1)


def _send_seconds(
    job: TrainingJob, layout: ParallelLayout, constants: Constants, tokens: float
) -> float:
    """Each chunk passes an activation on and a gradient back, split over the tensor ranks."""
    if layout.pp == 1:
        return 0.0
    size = tokens * job.shape.hidden * job.value_bytes / layout.tp
    link, network = _bandwidths(job, constants)
    # Ranks count up by tensor, replica, then stage, so on several nodes some stages lie apart.
    if job.gpus <= job.server.gpus_per_node:
        return 2 * layout.interleave * (LINK_HOP_SECONDS + size / link)
    one_gpu = network / job.server.gpus_per_node
    return 2 * layout.interleave * (constants.hop_seconds + size / one_gpu)


def _data_seconds(
    job: TrainingJob, layout: ParallelLayout, constants: Constants
) -> tuple[float, float]:
    """Traffic between replicas with each microbatch, and with the step's last one."""
    layers = layout.stage_layers(job.shape)
    size = layout.stage_parameters(job.shape) / layers * job.value_bytes
    once = layers * _gather_seconds(job, constants, size, ranks=layout.dp, stride=layout.tp)
    if layout.sharding == "zero3":  # gather weights for each pass, and scatter gradients
        return 3 * once, 3 * once
    return (once if layout.sharding == "zero2" else 0.0), 2 * once


def _gather_seconds(
    job: TrainingJob, constants: Constants, size: float, ranks: int, stride: int
) -> float:
    """An all-gather or reduce-scatter of `size` bytes among GPUs that lie `stride` apart."""
    link, network = _bandwidths(job, constants)
    per_node = job.server.gpus_per_node
    moved = size * (ranks - 1) / ranks
    if ranks == 1 or ranks * stride <= per_node:
        return (ranks - 1) * LINK_HOP_SECONDS + moved / link
    ranks_per_node = max(1.0, per_node / stride)
    newer = job.server.network_gbit_per_second >= 400 * per_node
    island_nodes = constants.island_nodes_400g if newer else constants.island_nodes
    far = 1 / (1 + (island_nodes * per_node / (ranks * stride)) ** 2)
    # A ring drives the NICs of all its GPUs in a node, but only one outside its island.
    nics = 1 / ((1 - far) / ranks_per_node + far)
    hops = math.log2(max(2.0, ranks / ranks_per_node))
    return hops * constants.hop_seconds + moved / min(link, nics * network / per_node)


def _bandwidths(job: TrainingJob, constants: Constants) -> tuple[float, float]:
    """Bytes per second of one GPU inside its node, and of a whole node to the others."""
    return (
        job.gpu.link_gb_per_second * 1e9 * constants.link,
        job.server.network_gbit_per_second * 1e9 / 8 * constants.network,
    )
