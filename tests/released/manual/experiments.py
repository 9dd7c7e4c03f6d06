import optuna
from torch.utils.tensorboard import SummaryWriter

from batchers.agents import evaluate, ppo


def objective(trial):
    learning_rate = trial.suggest_float("learning_rate", 1e-5, 1e-2, log=True)
    config = ppo.Config(
        "CartPole-v1", steps=4096, eval_every=2048, learning_rate=learning_rate, n_workers=0
    )
    with SummaryWriter(f"tracked/{trial.number}") as tracker:

        def on_log(step, metrics, agent):
            for name, value in metrics.items():
                tracker.add_scalar(name, value, step)
            if "eval/return" in metrics:
                trial.report(metrics["eval/return"], step)
            return not trial.should_prune()

        folder = ppo.train(config, on_log=on_log)
    if trial.should_prune():
        raise optuna.TrialPruned
    return evaluate(folder, episodes=10, n_workers=0)["mean_return"]


pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=1)
study = optuna.create_study(direction="maximize", pruner=pruner)
study.optimize(objective, n_trials=3)
print(study.best_params)
