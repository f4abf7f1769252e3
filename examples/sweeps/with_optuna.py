"""An Optuna study that ends with its allowance. It needs no line for that.

greentrain allowance create lab --budget "1 Wh"
python examples/sweeps/with_optuna.py --allowance lab --sensors simulated:a100@20ms
"""

import optuna
from train_once import sweep_flags, train


def main():
    flags = vars(sweep_flags(__doc__).parse_args())

    def objective(trial):
        return train(trial.suggest_float("lr", 1e-4, 3e-2, log=True), **flags)

    study = optuna.create_study(study_name="lr")
    study.optimize(objective, n_trials=100)
    print("Best:", study.best_params)
    return study


if __name__ == "__main__":
    main()
