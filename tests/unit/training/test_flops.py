import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from greentrain.integrations.batches import token_shape
from greentrain.training.flops import model_workload


def counted_flops(model, seq_len):
    batch = torch.randint(50, (2, seq_len))
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(batch).sum().backward()
    return counter.get_total_flops() / batch.numel()


def language_model():
    block = nn.TransformerEncoderLayer(16, 2, 40, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Embedding(50, 16), block, nn.Linear(16, 50))


def test_a_plain_transformer_matches_torchs_count():
    model = language_model()
    assert model_workload(model, 12).flops_per_token == counted_flops(model, 12)


def test_a_tied_head_is_computed_but_stored_once():
    model, tied = language_model(), language_model()
    tied[2].weight = tied[0].weight
    assert model_workload(tied).flops_per_token == model_workload(model).flops_per_token
    assert model_workload(tied).parameters == sum(item.numel() for item in tied.parameters())


def test_frozen_layers_cost_less():
    model = nn.Sequential(nn.Embedding(50, 8), *(nn.Linear(8, 8) for _ in range(3)))
    for index in (1, 3):
        model[index].requires_grad_(False)
    assert model_workload(model).flops_per_token == counted_flops(model, 4)


def test_images_and_unknown_routing_give_a_size_but_no_flops():
    experts = nn.ModuleDict({"experts": nn.ModuleList([nn.Linear(4, 4, bias=False)])})
    for model, size in ((nn.Conv2d(1, 2, 3), 20), (experts, 16)):
        workload = model_workload(model)
        assert (workload.flops_per_token, workload.parameters) == (None, size)


@pytest.mark.parametrize("model", [None, object(), nn.ReLU(), nn.LazyLinear(3)], ids=type)
def test_what_cannot_be_read_gives_none(model):
    assert model_workload(model) is None


def test_a_part_of_a_model_is_not_taken_for_the_whole():
    assert model_workload(language_model(), replicas=2) is None


IDS = torch.zeros(2, 5, dtype=torch.long, device="meta")  # its values cannot be read


@pytest.mark.parametrize(
    ("batch", "shape"),
    [
        (IDS, (2, 5)),
        ([IDS, IDS[:, :1]], (2, 5)),
        ({"labels": IDS[:, :1], "input_ids": IDS}, (2, 5)),
        ({"input_ids": IDS.flatten()}, (10,)),
        ({"inputs_embeds": torch.zeros(2, 5, 7)}, (2, 5)),
        ((torch.zeros(2, 3, 8, 8), IDS), None),
        ({"text": ["not yet", "tokens"]}, None),
        ([], None),
    ],
)
def test_tokens_are_found_by_shape(batch, shape):
    assert token_shape(batch) == shape


def test_a_checkpoint_holds_no_optimizer_state_for_frozen_weights():
    model = nn.Sequential(nn.Linear(70, 10, bias=False), nn.Linear(10, 2, bias=False))
    model[0].requires_grad_(False)
    assert model_workload(model).saved_parameters == 700 / 7 + 20
    assert model_workload(model, saves_frozen=False).saved_parameters == 20
