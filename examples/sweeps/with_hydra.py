"""A Hydra multirun that ends with its allowance. It needs no line for that.

    greentrain allowance create lab --budget "1 Wh"
    python examples/sweeps/with_hydra.py --multirun "lr=range(0.001,0.03,0.001)" \\
        allowance=lab sensors=simulated:a100@20ms
"""

import hydra
from hydra.core.config_store import ConfigStore
from train_once import train

ConfigStore.instance().store(
    "train", {"lr": 3e-3, "steps": 100, "allowance": None, "sensors": None}
)


@hydra.main(config_name="train", version_base=None)
def main(config):
    return train(**config)


if __name__ == "__main__":
    main()
