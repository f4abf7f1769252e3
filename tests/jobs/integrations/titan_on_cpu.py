"""What torchtitan 0.4 needs replaced to train on CPUs with torch 2.13. Import it before torchtitan.

Its Trainer, engine, model, FSDP, data loader, optimizers and checkpoints run unchanged.
"""

import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.functional import scaled_dot_product_attention

logged = []  # what went to TensorBoard: name, value and step


class SummaryWriter:
    def __init__(self, *_, **__):
        pass

    def add_scalar(self, *entry):
        logged.append(entry)

    def close(self):
        pass


def causal_attention(query, key, value, *_, scale=None, enable_gqa=False, **__):
    """In place of the kernel for packed documents. Here they see each other."""
    heads_first = (part.transpose(0, 1).float() for part in (query, key, value))
    options = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
    return scaled_dot_product_attention(*heads_first, **options).transpose(0, 1)


def shard_by_data(module, *, mesh, dp_mesh_dims=None, **options):
    """torch 2.13 cannot shard plain tensors on a mesh that has other dimensions too."""
    fully_shard(module, mesh=mesh["dp_shard"], **options)
    for one in module if isinstance(module, list) else [module]:
        one.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it adds


def nothing(*_, **__):
    return None


# Names that torch 2.15 has. Only the last is called.
pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = object
dist.set_timeout = dist.distributed_c10d._set_pg_timeout
sys.modules["torch.utils.tensorboard"] = SimpleNamespace(SummaryWriter=SummaryWriter)
for name in ("renderers", "renderers.base", "renderers.configs"):  # chat templates, unused here
    sys.modules[name] = MagicMock()

from torchtitan.tools import utils  # noqa: E402

utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "is_initialized"), nothing),
    reset_peak_memory_stats=nothing,
    current_device=lambda: 0,
    device_count=lambda: 1,
    get_device_name=lambda _: "CPU",
    get_device_properties=lambda _: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda _: {},
)

from torchtitan.distributed import fsdp  # noqa: E402
from torchtitan.models.common.attention import attention  # noqa: E402

fsdp.MixedPrecisionPolicy = lambda param_dtype_override_fn, **rest: MixedPrecisionPolicy(**rest)
fsdp.fully_shard = shard_by_data
attention.varlen_attn = causal_attention
