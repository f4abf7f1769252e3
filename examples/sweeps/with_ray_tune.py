"""A Ray Tune experiment that ends with its allowance. The addition is marked with `# +`.

    greentrain allowance create lab --budget "1 Wh"
    python examples/sweeps/with_ray_tune.py --allowance lab --sensors simulated:a100@20ms

Ray itself uses the network: see docs/guides/frameworks/ray-train.md.
"""

from ray import tune
from train_once import sweep_flags, train

from greentrain.integrations.ray_tune import AllowanceStopper


def main():
    flags = vars(sweep_flags(__doc__).parse_args())

    def objective(config):
        return {"loss": train(config["lr"], **flags)}

    results = tune.Tuner(
        objective,  # tune.with_resources(objective, {"gpu": 1}) gives each trial a GPU
        param_space={"lr": tune.loguniform(1e-4, 3e-2)},
        tune_config=tune.TuneConfig(
            metric="loss", mode="min", num_samples=100, max_concurrent_trials=1, reuse_actors=True
        ),
        run_config=tune.RunConfig(name="lr", stop=AllowanceStopper()),  # +
    ).fit()
    print("Best:", results.get_best_result().config)
    return results


if __name__ == "__main__":
    main()
