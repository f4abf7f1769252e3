"""FP8 by torchao's emulation: plain models, DDP, FSDP2, torch.compile and four trainers."""

import copy
import io
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from lightning.fabric import Fabric
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.compilers import nop
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torchao.float8 import float8_ops

from greentrain import Monitor
from greentrain.demo.model import TinyTransformer, next_character_loss
from greentrain.doctor.harness import Harness
from greentrain.doctor.training_checks import TrainingChecks
from greentrain.integrations import lightning as for_lightning
from greentrain.integrations import transformers as for_transformers
from greentrain.integrations.accelerate import AccelerateMonitor
from greentrain.integrations.fabric import FabricMonitor
from greentrain.settings import Settings
from greentrain.training.precision import PrecisionSwitch
from tests.jobs.integrations.any_host_speed import any_host_speed
from tests.jobs.integrations.checks import in_lightning, in_transformers, shared
from tests.jobs.integrations.checks.shared import FP8, agreed, report_of, tokens

BOTH = ("bf16", "fp8")
QUICK = {**FP8, "sensors": "simulated:h100@100ms"}
STEPS = FP8["total_steps"]
BATCH = tokens(3, length=7)  # 21 tokens, which the GPU's kernels would refuse


def new_model():
    torch.manual_seed(0)
    return TinyTransformer(width=32, layers=1)


def loss_of(model, batch=BATCH):
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(batch)
    return next_character_loss(logits.float(), batch)


@contextmanager
def fp8_products():
    """A list of the FP8 products that torchao makes, each checked as a GPU would."""
    products, prepare = [], float8_ops.preprocess_addmm

    def checked(left, right):
        parts = prepare(left, right)
        assert parts[0].element_size() == 1 and not any(side % 16 for side in parts[2].shape)
        products.append(parts[0].shape)
        return parts

    with mock.patch.object(float8_ops, "preprocess_addmm", checked):
        yield products


@contextmanager
def in_fp8(model):
    switch = PrecisionSwitch()
    switch.begin(BOTH, simulated=True)
    switch.wrap(model, ("fp8",))
    assert switch.offer() == (BOTH, {})
    switch.switch("fp8", BOTH)
    try:
        yield switch
    finally:
        switch.switch(None, BOTH)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def with_outlier(model, size):
    """The same function, with one feature so large that FP8 rounds the others away."""
    norm, layer = model.blocks[0].think[:2]
    with torch.no_grad():
        norm.weight[0] *= size
        norm.bias[0] *= size
        layer.weight[:, 0] /= size
    return model


def trained_model():
    model = new_model()
    optimizer = torch.optim.Adam(model.blocks[0].think.parameters(), lr=0.004)
    for _ in range(3):
        gradients(model, next_character_loss(model(BATCH), BATCH))
        optimizer.step()
    return model


def solo_only_training_changes_and_only_while_it_is_on():
    model, calls = new_model(), []
    model.blocks[0].merge.register_forward_hook(lambda *_: calls.append(1))
    before, plain = loss_of(model), gradients(model, loss_of(model))
    parts, state = [*model.modules(), *model.parameters()], torch.get_rng_state()
    attributes = [set(vars(module)) for module in model.modules()]
    with fp8_products() as products, in_fp8(model):
        products.clear()
        lowered = gradients(model, loss_of(model))
        assert len(products) == 4 * 3 and len(calls) == 3
        assert 0 < (lowered - plain).norm() < 0.1 * plain.norm()
        assert parts == [*model.modules(), *model.parameters()]
        assert model.state_dict().keys() == new_model().state_dict().keys()
        for no_training in (torch.no_grad, torch.inference_mode):
            with no_training():
                assert torch.equal(loss_of(model), before)
        model.blocks[0].merge._forward_hooks.clear()
        torch.save(model, saved := io.BytesIO())
        twin = copy.deepcopy(model)
    assert b"torchao" not in saved.getvalue() and b"precision" not in saved.getvalue()
    for same in (model, twin, torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        assert torch.equal(loss_of(same), before)
    assert attributes == [set(vars(module)) for module in model.modules()]
    new_model()
    assert torch.equal(state, torch.get_rng_state())


def solo_heads_adapters_and_odd_layers_are_left_out():
    class Custom(nn.Linear):
        def forward(self, x):
            return super().forward(x).relu()

    names = ("lm_head", "lora_A", "tied", "wanted")
    layers = {name: nn.Linear(32, 32, bias=False) for name in names}
    layers |= {"odd": nn.Linear(32, 40), "small": nn.Linear(32, 16), "custom": Custom(32, 32)}
    layers |= {"gpt2": transformers.Conv1D(48, 32), "words": nn.Embedding(32, 32)}
    model = nn.ModuleDict(layers | {"last": nn.Linear(32, 32)})
    model.tied.weight = model.words.weight
    x = torch.randn(5, 32)
    plain = model.gpt2(x)
    with in_fp8(model):
        assert [name for name in model if "forward" in vars(model[name])] == ["wanted", "gpt2"]
        assert 0 < (model.gpt2(x) - plain).norm() < 0.1 * plain.norm()
        model.wanted(x).relu_().sum().backward()
        assert model.wanted(x[:0]).shape == (0, 32)  # an expert without tokens
    switch = PrecisionSwitch()
    switch.begin(BOTH, simulated=True)
    switch.wrap(model.odd, ("fp8",))
    assert "no plain linear layer" in switch.fp8_refusal(started=False)


def solo_recomputation_gives_the_same_gradients():
    model = new_model()
    with in_fp8(model):
        whole = gradients(model, loss_of(model))
        for reentrant in (False, True):
            blocks = partial(checkpoint, model.blocks[0], use_reentrant=reentrant)
            with mock.patch.object(model.blocks, "forward", blocks):
                assert torch.equal(gradients(model, loss_of(model)), whole)


def solo_a_layer_that_fails_is_run_again_and_fp8_is_withdrawn():
    model = new_model()
    before = loss_of(model)
    with in_fp8(model) as switch:
        with pytest.raises(RuntimeError, match="shapes"):
            model.blocks[0].merge(torch.ones(2, 48))
        assert not switch.has_failed
        with mock.patch.object(float8_ops, "preprocess_addmm", side_effect=RuntimeError("cuBLAS")):
            assert torch.equal(loss_of(model), before)
        assert switch.has_failed and "cuBLAS" in switch.offer()[1]["fp8"]


def solo_a_backward_pass_that_fails_in_fp8_is_done_without():
    model = new_model()
    plain = gradients(model, loss_of(model))
    with in_fp8(model) as switch:
        loss = loss_of(model)
        with mock.patch.object(float8_ops, "preprocess_addmm", side_effect=RuntimeError("cuBLAS")):
            assert (gradients(model, loss) - plain).norm() < 0.1 * plain.norm()
        assert switch.has_failed and "cuBLAS" in switch.offer()[1]["fp8"]


def solo_a_recomputation_may_succeed_where_the_first_pass_failed():
    model = new_model()
    blocks = partial(checkpoint, model.blocks[0], use_reentrant=False)
    with in_fp8(model) as switch, mock.patch.object(model.blocks, "forward", blocks):
        with mock.patch.object(float8_ops, "preprocess_addmm", side_effect=torch.OutOfMemoryError):
            loss = loss_of(model)
        assert gradients(model, loss).isfinite().all() and switch.has_failed


def solo_a_gradient_penalty_and_frozen_layers_work_as_without():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 1))
    model[1].requires_grad_(False)
    x = torch.randn(5, 32, requires_grad=True)

    def penalty_gradient():
        hidden = model[0](x).tanh() + 1
        hidden += model[1](hidden)  # a frozen layer does not keep its input
        (slope,) = torch.autograd.grad(model[2](hidden).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model[0].weight)[0]

    plain = penalty_gradient()
    with in_fp8(model) as switch, fp8_products() as products:
        assert 0 < (penalty_gradient() - plain).norm() < 0.15 * plain.norm()
        products.clear()
        model[1](x).sum().backward()
        assert len(products) == 2 and not switch.has_failed


def solo_the_gap_does_not_depend_on_how_the_loss_is_scaled():
    model, ratios, entry = trained_model(), [], torch.autograd._engine_run_backward
    for parts, scale in ((1, 1), (4, 1), (1, 1024)):
        with in_fp8(model) as switch:
            switch.loss_gap(0, 1.0)
            for _ in range(parts):
                ((share := loss_of(model) / parts) * scale).backward()
            gap = switch.loss_gap(1, share)
        ratios.append(gap.rise / gap.loss)
    assert ratios[0] and ratios == pytest.approx([ratios[0]] * 3, rel=0.01)
    assert torch.autograd._engine_run_backward is entry


def solo_it_is_not_switched_on_where_compiling_it_would_end_the_job():
    model, switch = new_model(), PrecisionSwitch()
    switch.begin(BOTH, simulated=True)
    switch.wrap(model, ("fp8",))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert "fail rather than recompile" in switch.fp8_refusal()
    assert switch.offer() == (BOTH, {})

    def no_backward(graph, inputs):
        raise RuntimeError("fp8e4nv is not supported")

    inductor = aot_autograd(fw_compiler=nop, bw_compiler=no_backward)
    with (
        mock.patch.dict(torch._dynamo.utils.counters, inductor={"fxgraph_cache_miss": 1}),
        mock.patch.object(torch, "compile", partial(torch.compile, backend=inductor)),
        pytest.raises(RuntimeError, match="fp8e4nv"),
    ):
        switch.switch("fp8", BOTH)
    assert "fp8e4nv" in switch.offer()[1]["fp8"] and "forward" not in vars(model.blocks[0].merge)


def solo_the_gap_follows_the_loss_of_the_same_batch_in_both_precisions():
    for size, least, most in ((1, -0.003, 0.003), (1e7, 0.04, 0.12)):
        model = with_outlier(trained_model(), size)
        plain = loss_of(model).item()
        with in_fp8(model) as switch:
            switch.loss_gap(0, plain)
            (loss := loss_of(model)).backward()
            gap = switch.loss_gap(1, loss)
        true, found = 1 - plain / loss.item(), gap.rise / gap.loss
        assert least < true < most and least / 2 < found < most
        assert gap.spoiled == (size > 1)


def solo_a_compiled_model_recompiles_once_and_survives_a_failure_to():
    torch._dynamo.reset()
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 1)), torch.randn(5, 32)
    backend = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    before = compiled(x)
    with in_fp8(compiled) as switch:
        for step in (1, 2):
            (lowered := compiled(x)).sum().backward()
            gap = switch.loss_gap(step, 1.0)
        assert gap.rise and torch.allclose(lowered, model(x)) and not torch.equal(lowered, before)
    assert torch.equal(compiled(x), before) and backend.frame_count == 2

    def refusing_fp8(graph, inputs):
        assert "Product" not in graph.code and "trampoline" not in graph.code
        return lambda *inputs: calls.append(1) or graph(*inputs)

    torch._dynamo.reset()
    calls, compiled = [], torch.compile(model, backend=refusing_fp8)
    with in_fp8(compiled):
        assert torch.allclose(compiled(x), lowered)
    calls.clear()
    assert torch.equal(compiled(x), before) and calls == [1]


def train(model, monitor, is_done, rate=0.02):
    """Returns whether each step was in FP8, and the losses."""
    optimizer, in_fp8, losses = torch.optim.SGD(model.parameters(), lr=rate), [], []
    with fp8_products() as products:
        while len(in_fp8) < STEPS and not is_done(in_fp8):
            products.clear()
            (loss := loss_of(model)).backward()
            optimizer.step()
            optimizer.zero_grad()
            in_fp8.append(bool(products))
            losses.append(loss.item())
            monitor.step(loss=loss)
    return in_fp8, losses


def is_undone(in_fp8):
    return any(in_fp8) and not in_fp8[-1]


def pair_fsdp2_keeps_it_where_it_saves():
    model, mesh = new_model(), init_device_mesh("cpu", (2,))
    for part in (model.blocks[0], model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    def is_kept(in_fp8):
        said = torch.tensor(sum("fp8 is kept" in call.args[0] for call in inform.call_args_list))
        torch.distributed.all_reduce(said)
        return said or is_undone(in_fp8)

    with (
        mock.patch("greentrain.training.session.inform") as inform,
        any_host_speed(),
        shared.fp8_speed(4),
        Monitor(**FP8 | {"quiet": False}) as monitor,
    ):
        in_fp8, losses = train(monitor.wrap(model), monitor, is_kept)
    report = report_of(monitor)
    (switch,) = (action for action in report.actions if action.kind == "precision")
    assert agreed(in_fp8) == [step >= switch.step for step in range(len(in_fp8))]
    assert losses[-1] < losses[switch.step] and not report.warnings
    assert shared.rank() or "On the same batches the loss" in str(inform.call_args_list)


def pair_ddp_undoes_it_where_it_is_slower():
    model = new_model()
    with shared.fp8_speed(0.25), Monitor(**QUICK) as monitor:
        in_fp8, _ = train(monitor.wrap(DistributedDataParallel(model)), monitor, is_undone)
    shared.check_undone(report_of(monitor), agreed(in_fp8), "saved no measurable energy")
    agreed(model.blocks[0].merge.weight.tolist())


def pair_ddp_undoes_it_where_it_raises_the_loss_too_little_for_a_jump():
    model = DistributedDataParallel(with_outlier(trained_model(), 1e7))
    with any_host_speed(), shared.fp8_speed(4), Monitor(**FP8) as monitor:
        in_fp8, losses = train(monitor.wrap(model), monitor, is_undone, rate=0.0)
    assert 1.01 < max(losses) / losses[0] < 1.15
    shared.check_undone(report_of(monitor), agreed(in_fp8), "raised the loss by")


def pair_an_error_on_one_rank_ends_fp8_on_both_and_not_the_job():
    model, broken = (
        DistributedDataParallel(new_model()),
        mock.Mock(side_effect=RuntimeError("cuBLAS")),
    )

    def is_done(in_fp8):
        if any(in_fp8) and shared.rank() == 1:
            float8_ops.preprocess_addmm = broken  # until `fp8_products` ends
        anyone = torch.tensor(int(not any(in_fp8) or monitor.precision == "fp8"))
        torch.distributed.all_reduce(anyone)
        return not anyone

    with any_host_speed(), shared.fp8_speed(4), Monitor(**FP8) as monitor:
        train(monitor.wrap(model), monitor, is_done)
    report = report_of(monitor)
    assert report.status == "completed" and "cuBLAS" in shared.refusal(report, "fp8")
    assert "no longer run in fp8" in report.actions[-1].reason
    agreed(model.module.blocks[0].merge.weight.tolist())


def solo_the_trainer_in_bf16_switches_and_saves_a_plain_model():
    callback = for_transformers.GreenTrainCallback(**QUICK)
    model, counts = in_transformers.new_model(tie_word_embeddings=True), []

    def end_in_fp8(state, control):
        counts.append(len(products))
        if counts[-2:-1] and counts[-1] > counts[-2]:
            control.should_training_stop = control.should_save = control.should_evaluate = True

    options = {"max_steps": STEPS, "bf16": True, "gradient_checkpointing": True}
    callbacks = [callback, in_transformers.AfterStep(end_in_fp8)]
    trainer = in_transformers.new_trainer(callbacks, model=model, **options)
    with shared.fp8_speed(1), fp8_products() as products:
        trainer.train()
    assert len(products) == counts[-1] and not report_of(callback.monitor).warnings
    loaded = type(model).from_pretrained(f"saved/checkpoint-{len(counts)}")
    assert all(map(torch.equal, loaded.parameters(), model.parameters()))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def solo_lightning_in_bf16_switches():
    class Module(in_lightning.Module):
        def training_step(self, batch):
            products.clear()
            loss = next_character_loss(self.model(batch), batch)
            self.trainer.should_stop = bool(products)
            return loss

    callback, module = for_lightning.GreenTrainCallback(**QUICK), Module()
    module.model = new_model()
    with shared.fp8_speed(1), fp8_products() as products:
        in_lightning.fit(module, [callback], max_steps=STEPS, precision="bf16-mixed")
    report = report_of(callback.monitor)
    assert len(products) == 4 * 3 and not report.warnings
    assert [action.value for action in report.actions] == ["fp8"]


def train_until_fp8(model, optimizer, monitor, backward):
    with shared.fp8_speed(1), fp8_products() as products, monitor:
        for _ in range(STEPS):
            products.clear()
            backward(loss := next_character_loss(model(BATCH), BATCH))
            optimizer.step()
            optimizer.zero_grad()
            monitor.step(batch=BATCH, loss=loss)
            if products:
                break
    report = report_of(monitor)
    assert len(products) == 4 * 3 and not report.warnings
    assert [action.value for action in report.actions] == ["fp8"]


def solo_fabric_in_bf16_switches():
    fabric, model = Fabric(accelerator="cpu", precision="bf16-mixed"), new_model()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=0.02))
    train_until_fp8(model, optimizer, FabricMonitor(fabric, model, **QUICK), fabric.backward)


def solo_accelerate_in_bf16_switches():
    AcceleratorState._reset_state(reset_partial_state=True)
    host, model = Accelerator(cpu=True, mixed_precision="bf16"), new_model()
    model, optimizer = host.prepare(model, torch.optim.SGD(model.parameters(), lr=0.02))
    train_until_fp8(model, optimizer, AccelerateMonitor(host, model, **QUICK), host.backward)


def solo_the_doctor_measures_it():
    harness = Harness(Settings.parse({"sensors": "simulated:h100@20ms"}), 0.1)
    check = TrainingChecks(harness, "cpu").precisions("precisions")
    assert check.passed, check.text
    assert check.figures["fp8_step_joules"] > 0 and abs(check.figures["fp8_loss_gap_ratio"]) < 0.01
