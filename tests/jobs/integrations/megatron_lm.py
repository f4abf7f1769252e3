"""A stand-in for Megatron-LM's training.py, into which the manual's recipe is pasted.

It offers the recipe no name that the real file lacks at the same place, in either of NVIDIA's
commits 86df799 and 000229a. So `signal` is not imported, and `batch_size` is bound late.
"""

import gc
import re
import signal
import textwrap
from types import SimpleNamespace

import torch.distributed as dist
from megatron.core import mpu

from greentrain.integrations.loop import _attached

# A line that holds the first words of a comment in the recipe is replaced by the piece under it.
TRAINING_PY = """
# Among the imports

def train(model, iteration):
    args = get_args()
    # In train
    while iteration < args.train_iters:
        loss_dict = train_step()
        iteration += 1
        batch_size = mpu.get_data_parallel_world_size() * args.micro_batch_size
        # In that loop
        if any(get_signal_handler().signals_received()):
            save_checkpoint(iteration)
            raise SystemExit(0)
    return iteration
"""


def pasted(recipe):
    pieces = re.split(r"^(?=# )", recipe, flags=re.MULTILINE)[1:]

    def paste(place):
        (piece,) = (piece for piece in pieces if piece.startswith(place[2]))
        return textwrap.indent(piece, place[1])

    source, places = re.subn(r"^( *)(# .*)", paste, TRAINING_PY, flags=re.MULTILINE)
    assert places == len(pieces)
    return source


def pretrain(recipe, model, iteration, train_iters):
    """Returns the iterations that were saved, and whether Megatron-LM left by `sys.exit`."""
    saved, signals = [], []

    def signals_received():
        everyones = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, bool(signals))
        return everyones

    handler = SimpleNamespace(sig=signal.SIGUSR2, signals_received=signals_received)
    args = SimpleNamespace(train_iters=train_iters, micro_batch_size=8, seq_length=32)
    module = {
        "mpu": mpu,
        "get_args": lambda: args,
        "get_signal_handler": lambda: handler,
        "train_step": lambda: dist.barrier() or {"lm loss": 2.5},
        "evaluate": dist.barrier,
        "save_checkpoint": saved.append,
    }
    exec(pasted(recipe), module)
    signal.signal(handler.sig, lambda number, _: signals.append(number))
    try:
        iteration = module["train"](model, iteration)
        gc.collect()  # the run must outlive `train`
        module["save_checkpoint"](iteration)
        module["evaluate"]()
    except SystemExit:
        return saved, True
    finally:
        _attached[id(model[0])].end(None)  # as the end of the process would
    return saved, False
