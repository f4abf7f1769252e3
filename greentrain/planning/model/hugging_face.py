"""A model's shape from a Hugging Face config.json."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from greentrain.core.errors import SettingError, naming
from greentrain.core.units import parse_count
from greentrain.planning.model.shape import Shape

MAX_CONFIG_BYTES = 1 << 22
_KEYS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_width": ("head_dim",),
    "inner": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"),
    "vocab": ("vocab_size",),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
}
# Without the key, transformers takes the default of the model's class.
_UNTIED_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gpt_neox", "gptj", "olmo", "olmo2", "phi3")


def read_config(path: Path) -> Shape:
    """The sequence length stays at its default: a config holds the longest, not the one trained."""
    path = path / "config.json" if path.is_dir() else path
    config = _load(path)
    if isinstance(text_model := config.get("text_config"), dict):
        config = config | text_model
    sizes = {name: _size(path, config, keys) for name, keys in _KEYS.items()}
    for name in ("layers", "hidden", "vocab"):
        if not sizes[name]:
            raise SettingError(
                f"{path} has no {_KEYS[name][0]}; is it a transformer's config.json?"
            )
    if sizes["experts"] > 1 or config.get("is_encoder_decoder") is True:
        raise SettingError(
            f"{path} describes a mixture of experts or an encoder-decoder, and only dense single "
            "stacks are modelled. Scale up a pilot run with --from instead"
        )
    tied = bool(config.get("tie_word_embeddings", config.get("model_type") not in _UNTIED_TYPES))
    embeddings = sizes["vocab"] * sizes["hidden"] * (1 if tied else 2)
    parameters = sizes["layers"] * _layer_parameters(config, sizes) + embeddings
    return Shape(
        parameters, sizes["layers"], sizes["hidden"], vocab=sizes["vocab"], tied_embeddings=tied
    )


def _load(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file() or path.stat().st_size > MAX_CONFIG_BYTES:
            raise OSError("it must be an existing file of at most 4 MiB")
        config = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise SettingError(f"--config: cannot read {path} as JSON: {error}") from None
    if not isinstance(config, dict):
        raise SettingError(f"--config: {path} should hold one JSON object")
    return config


def _size(path: Path, config: dict[str, Any], keys: tuple[str, ...]) -> int:
    """0 if the config does not say."""
    key = next((key for key in keys if config.get(key)), None)
    with naming(f"{path}: {key}"):
        return parse_count(config[key]) if key else 0


def _layer_parameters(config: dict[str, Any], sizes: dict[str, int]) -> int:
    """The matrices of one layer. Norms and biases are under a thousandth of them."""
    hidden, heads = sizes["hidden"], sizes["heads"] or 1
    head_width = sizes["head_width"] or hidden // heads
    one_kv_head = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if one_kv_head else sizes["kv_heads"] or heads
    activation = str(config.get("hidden_act") or config.get("activation_function"))
    gated = activation in ("silu", "swiglu") or str(config.get("model_type")).startswith("gemma")
    feed_forward = (3 if gated else 2) * hidden * (sizes["inner"] or 4 * hidden)
    return 2 * hidden * head_width * (heads + kv_heads) + feed_forward
