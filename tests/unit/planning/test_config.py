import json
from pathlib import Path

import pytest
from pytest import approx

from greentrain.core.errors import SettingError
from greentrain.planning import plan

LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
GPT2 = {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None, "vocab_size": 50257}


def planned(config, encoding="utf-8", **more):
    text = config if isinstance(config, str) else json.dumps(config)
    Path("config.json").write_text(text, encoding=encoding)
    return plan(config=Path(), tokens="1B", gpu="h100", gpus=8, **more)


@pytest.mark.parametrize(
    ("config", "parameters"),
    [(LLAMA_3_8B, 8.03e9), ({"text_config": LLAMA_3_8B}, 8.03e9), (GPT2, 124.4e6)],
)
def test_a_config_gives_the_published_size(config, parameters):
    assert planned(config).shape.parameters == approx(parameters, rel=0.01)


def test_an_input_embedding_does_no_arithmetic():
    shape = planned(LLAMA_3_8B, "utf-8-sig", seq_len=1).shape
    assert shape.flops_per_token() == approx(6 * (8.03e9 - 128256 * 4096), rel=1e-3)


@pytest.mark.parametrize(
    ("config", "more", "message"),
    [
        ("{", {}, "cannot read"),
        ("[]", {}, "one JSON object"),
        ({"hidden_size": 768}, {}, "has no num_hidden_layers"),
        (GPT2 | {"n_layer": -1}, {}, "n_layer: -1 should be a whole number"),
        (LLAMA_3_8B | {"num_local_experts": 8}, {}, "mixture of experts"),
        (LLAMA_3_8B, {"layers": 40}, "--layers is 40, but .* says 32"),
        (LLAMA_3_8B, {"parameters": "70B"}, "describes a model of 8.03e.09"),
    ],
)
def test_a_bad_config_names_its_fault(config, more, message):
    with pytest.raises(SettingError, match=message):
        planned(config, **more)
