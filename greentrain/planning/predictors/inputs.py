"""From a request to the model's inputs: shape, server, GPU counts and amount of work."""

from __future__ import annotations

from dataclasses import replace

from greentrain.core.errors import SettingError, naming
from greentrain.core.gpus import Gpu, gpu_named
from greentrain.core.servers import Server, describe_node, site_with, usual_server
from greentrain.planning.choice import Placement
from greentrain.planning.model.hugging_face import read_config
from greentrain.planning.model.shape import Shape, fill_shape
from greentrain.planning.request import MAX_GPUS, Request
from greentrain.settings import Settings


def requested_shape(request: Request) -> Shape:
    if request.config is None:
        sizes = (request.layers, request.hidden, request.seq_len, request.vocab)
        return fill_shape(request.parameters, *sizes)
    shape = read_config(request.config)
    for name in ("layers", "hidden", "vocab"):
        if getattr(request, name) not in (None, getattr(shape, name)):
            raise SettingError(
                f"--{name} is {getattr(request, name)}, but {request.config} says "
                f"{getattr(shape, name)}; keep one"
            )
    parameters = request.parameters or shape.parameters
    if not 2 / 3 < parameters / shape.parameters < 3 / 2:
        raise SettingError(
            f"--parameters is {parameters:.3g}, but {request.config} describes a model of "
            f"{shape.parameters:.3g}; keep one"
        )
    sizes = (shape.layers, shape.hidden, request.seq_len, shape.vocab)
    return fill_shape(parameters, *sizes, shape.tied_embeddings)


def site_gpu(place: Placement) -> Gpu | None:
    if place.site is None or place.site.gpu is None:
        return None
    with naming(f"{place.site.path}: gpu"):
        return gpu_named(place.site.gpu)


def requested_server(request: Request, place: Placement, gpu: Gpu) -> Server:
    site_gpu(place)  # raises if the site's profile names an unknown GPU
    site, host_watts = site_with(place.site, gpu.name), place.settings.host_watts
    server = describe_node(usual_server(gpu.name), site, host_watts, request.gpus_per_node)
    return replace(server, network_gbit_per_second=request.network) if request.network else server


def requested_counts(request: Request, gpus_per_node: int) -> tuple[int, ...]:
    return request.gpus or tuple(nodes * gpus_per_node for nodes in request.nodes)


def check_size(place: Placement, gpus: int, nodes: int) -> None:
    if gpus > MAX_GPUS:
        raise SettingError(f"{gpus:,} GPUs are too many; the limit is {MAX_GPUS:,}")
    if place.site and place.site.nodes and nodes > place.site.nodes:
        raise SettingError(
            f"{gpus:,} GPUs take {nodes:,} nodes, but {place.site.name} has {place.site.nodes:,}"
        )


def requested_tokens(request: Request, settings: Settings, step_tokens: float) -> float:
    tokens = request.tokens or settings.total_tokens or (settings.total_steps or 0) * step_tokens
    if not tokens:
        raise SettingError(
            "the amount of work is missing; give --tokens (as in 300B) or --total-steps"
        )
    return tokens
