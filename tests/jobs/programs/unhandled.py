"""Training that knows nothing of greentrain, and handles no signal: `unhandled.py KIND STEPS`.

Every step lowers each weight by one, so a saved state shows how many whole steps it holds.
"""

import atexit
import gc
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (torch.nn.Parameter(torch.zeros(4)) for _ in range(2))

    def forward(self, input_ids=None, labels=None):
        time.sleep(0.02)
        return {"loss": self.first.sum() + self.second.sum()}


ROWS = [{"input_ids": torch.ones(8, dtype=torch.long)}] * 64


def plain(steps, model=None, optimizers=None):
    model = model or Model()
    optimizers = optimizers or [torch.optim.SGD([p], lr=1) for p in model.parameters()]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 1, gamma=1)
    for _ in range(steps):
        model()["loss"].backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()


def slow_save(steps):
    plain(steps)
    with Path("final").open("w", buffering=1) as file:
        print("first half", file=file)
        while not Path("go").exists():
            time.sleep(0.02)
        print("second half", file=file)


def beside(steps):
    plain(1)
    Path("stepped").touch()
    plain(steps)


def two_stages(steps):
    model = Model()
    warm_up = torch.optim.SGD(model.parameters(), lr=0)
    warm_up.step()
    plain(steps, model)


def graphed(steps):
    """After a step to warm up, Python's part of the optimizer never runs again."""
    model, capturing = Model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    plain(1, model, [optimizer])

    class Graph:
        def capture_end(self):
            capturing.clear()

        def replay(self):
            time.sleep(0.02)
            for weights in model.parameters():
                weights.data -= 1

    torch.cuda.CUDAGraph, torch.cuda.is_initialized = Graph, lambda: True
    torch.cuda.is_current_stream_capturing = lambda: bool(capturing)
    capturing.append(graph := Graph())
    optimizer.step()  # with no gradients, so that it changes nothing, as in a real capture
    graph.capture_end()
    for _ in range(steps):
        graph.replay()


def ddp(steps):
    dist.init_process_group("gloo")
    plain(steps, torch.nn.parallel.DistributedDataParallel(Model()))


def sharded(steps):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    plain(steps, fully_shard(Model(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,))))


def transformers(steps):
    from transformers import Trainer, TrainingArguments

    options = {"optim": "sgd", "learning_rate": 1, "lr_scheduler_type": "constant"}
    options |= {"max_grad_norm": 0, "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    arguments = TrainingArguments("out", max_steps=steps, report_to="none", **options)
    Trainer(Model(), arguments, train_dataset=ROWS).train()


def stages(steps):
    """Two short stages, one that the budget stops, and one more."""
    from transformers import Trainer, TrainingArguments

    for length in (2, 3, steps, steps):
        options = {"report_to": "none", "use_cpu": True, "disable_tqdm": True}
        arguments = TrainingArguments("out", max_steps=length, **options)
        trainer = Trainer(Model(), arguments, train_dataset=ROWS)
        try:
            trainer.train()
        finally:
            Path("final").write_text(str(trainer.state.global_step))


def lightning(steps):
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    def trainer(steps, *callbacks):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return Trainer(max_steps=steps, callbacks=list(callbacks), **quiet)

    loader = torch.utils.data.DataLoader(ROWS, batch_size=8)
    if "OWN_CALLBACK" in os.environ:
        from greentrain.integrations.lightning import GreenTrainCallback

        first = trainer(3, GreenTrainCallback())
        first.fit(Module(), loader)
        assert sum(isinstance(item, GreenTrainCallback) for item in first.callbacks) == 1
    trainer(steps).fit(Module(), loader)


if __name__ == "__main__":
    # On a busy machine, collecting a framework's modules at the exit would outlast the grace.
    atexit.register(gc.freeze)
    globals()[sys.argv[1]](int(sys.argv[2]))
