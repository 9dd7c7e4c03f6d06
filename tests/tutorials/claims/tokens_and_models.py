"""Lessons 16 to 18."""

from math import inf

FREE = "histories['beta = 0']"  # for each update: the reward, the KL, and the share that is wanted
ESTIMATE = "runs[{!r}][1][:, -1].mean() - best"  # the final error at the start

CLAIMS = {
    "16": [
        ("negative as often as it is positive", "results['pretrained']['reward']", -0.5, 0.5),
        ("more than 70% of its reviews are positive", f"{FREE}[:, 2].max()", 0.7, 1),
        ("Its reward rises above 5", "results[0]['reward']", 5, inf),
        ("almost none of its reviews are well formed", "results[0]['wanted']", 0, 0.1),
        ("as a jump in the KL divergence", f"{FREE}[-10:, 1].mean()", 10, inf),
        ("The reward ends lower than without a penalty", "results[0.6]['reward']", 0.5, 3),
        (
            "more of the reviews are what we want than before training",
            "results[0.6]['wanted'] - results['pretrained']['wanted']",
            0.1,
            1,
        ),
        ("the model learns less", "results[0.6]['reward'] - results[3]['reward']", 0.2, inf),
        ("The loss starts at", "losses[0]", 0.69, 0.7),
        ("After 100 steps, more than 70%", "results['DPO']['wanted']", 0.7, 1),
    ],
    "17": [
        ("takes hundreds of steps", "min(x[:, 0].mean() for x in lengths.values())", 200, inf),
        ("fewer than 30 steps per episode", "lengths[50][:, 2:].mean(0).max()", 14, 30),
        ("more than 60 in its tenth", "lengths[0][:, 9].mean()", 60, inf),
        ("at most two cells have a value", "(runs[0][0][1][1] > 0).sum()", 1, 2),
        ("spread through much of the maze", "(runs[50][0][1][1] > 0).sum()", 20, 46),
        (
            "about equally bad",
            "mistakes['tree search'][0] - mistakes['flat search'][0]",
            -0.15,
            0.15,
        ),
        ("in more than 10% of the positions", "mistakes['flat search'][-1]", 0.1, 1),
        ("makes almost no mistakes", "mistakes['tree search'][-1]", 0, 0.02),
    ],
    "18": [
        ("Q-learning never reaches the goal", "max(runs['Q-learning'][2])", -inf, -30),
        ("very same code finds the shortest", "min(runs['Q-learning, with falls'][2])", -13, -13),
        ("worth more than is possible", ESTIMATE.format("Q-learning"), 0.5, inf),
        ("Its policy steps off the cliff", "max(runs['Q-learning'][2])", -inf, -39),
        ("its estimate is right", ESTIMATE.format("Q-learning, with falls"), -0.3, 0.3),
        ("IQL finds the shortest path", "min(runs['IQL'][2])", -13, -13),
        ("Its estimate is a little too low", ESTIMATE.format("IQL"), -2.5, 0),
        ("No recorded episode goes", "sum(START in p and GOAL in p for p in paths)", 0, 0),
    ],
}
