"""The Trainer's `hyperparameter_search` within an allowance. The addition is marked with `# +`.

greentrain allowance create lab --budget "1 Wh"
python examples/sweeps/with_transformers.py --allowance lab --sensors simulated:a100@20ms
"""

from train_once import sweep_flags
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from greentrain.demo.text import VOCABULARY, Corpus
from greentrain.integrations.transformers import GreenTrainCallback


def main():
    args = sweep_flags(__doc__).parse_args()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    rows = [{"input_ids": row, "labels": row} for row in Corpus().batch(832, 32)[0]]
    trainer = Trainer(
        model_init=lambda: LlamaForCausalLM(config),
        args=TrainingArguments("runs/search", max_steps=args.steps, report_to="none"),
        train_dataset=rows[32:],
        eval_dataset=rows[:32],
        callbacks=[GreenTrainCallback(allowance=args.allowance, sensors=args.sensors)],  # +
    )
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 1e-4, 3e-2, log=True)},
        n_trials=100,
        backend="optuna",
    )
    print("Best:", best.hyperparameters)
    return best


if __name__ == "__main__":
    main()
