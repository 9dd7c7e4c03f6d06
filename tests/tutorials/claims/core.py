"""Lessons 00 to 11."""

from math import inf

GAP = "{0}[{1}].recent_return - {0}[{2}].recent_return"  # between two lambdas
SAFE_RETURN = "min(curves[k].recent_return for k in ('clip', 'trust region'))"
# In how many of seven rounds the next batch's playing meets this batch's learning: no duration.
MEETINGS = "(lambda t: ((t[1:, 0] < t[:-1, 3]) & (t[1:, 1] > t[:-1, 2])).sum())(timelines[{!r}])"

CLAIMS = {
    "00": [
        ("the answer is 1 at every size", "max(abs(x - 1) for x in masked)", 0, 1e-6),
        ("right for one episode", "unmasked[0]", 1, 1),
        ("over two thirds of the tensor is padding", "1 - unmasked[-1]", 2 / 3, 1),
        ("More data makes it *worse*", "unmasked[1] - unmasked[-1]", 0.1, 1),
        ("more than 12 degrees from upright", "final_angle.abs().min()", 12, inf),
    ],
    "01": [
        ("the mean return is above 450", "means[0]", 450, 500),
        ("the coin toss, under 30", "means[-1]", 0, 30),
        ("can differ by hundreds", "returns[60:90].max() - returns[60:90].min()", 200, 500),
        ("the number of workers does not", "again == episodes", 1, 1),
        ("Segments have no padding", "first.mask().all() and second.mask().all()", 1, 1),
        (
            "goes on where the middle one stopped",
            "(second['frame'][:, 0] == first['_frame'][:, -1])[~first['_done'][:, -1]].all()",
            1,
            1,
        ),
    ],
    "02": [
        ("settles on the exact slope", "with_log[-1]", 0.135, 0.185),
        ("settles *below zero*", "without_log[-1]", -inf, -0.04),
        (
            "the same mean, up to sampling error",  # in standard errors
            "(along[0] - along[1]).mean() / (along[0] - along[1]).std() * 400**0.5",
            -3,
            3,
        ),
        ("more than half of the gradient's variance", "ratio", 2, inf),
        ("some episodes push the wrong way", "(along[1] < 0).mean()", 0.05, 0.5),
        (
            "Both runs end above 150",
            "min(plain_curve.recent_return, centred_curve.recent_return)",
            150,
            200,
        ),
    ],
    "03": [
        ("by 30 or more", "(table['return/greedy'] - table['return/sampling']).max()", 30, inf),
        ("It ends above 150", "evaluations['return/greedy'].iloc[-1]", 150, 200),
        (
            "training that went on while one evaluation was played",
            "(evaluations['arrived_at'] - evaluations.index).iloc[:-2].gt(0).all()",
            1,
            1,
        ),
        (
            "The sampling curve is identical",
            "train('again') or read_runs('again').query('name == \"return/sampling\"')"
            ".value.tolist() == table['return/sampling'].dropna().tolist()",
            1,
            1,
        ),
    ],
    "04": [
        ("learns the *worse* road", "without_curve.recent_return", 1, 1.3),
        ("finds the road before that worthless", "myopic_values[:11].abs().max()", 0, 0.3),
        ("only from the last piece", "myopic_values[11:].min()", 2.4, 3.3),
        ("come close to the exact ones", "(far_values - true_values).abs().max()", 0, 0.3),
        ("takes the patient road", "with_curve.recent_return", 2.7, 3),
        ("a return above 150", "cartpole_curve.recent_return", 150, 200),
    ],
    "05": [
        ("the batch is full", "batch.mask().all()", 1, 1),
        ("the correct critic finds 10", "forever[0][1][40_000]", 9.8, 10.2),
        ("The mistaken one finds 2.63", "forever[1][1][40_000]", 2.58, 2.68),
        ("the correct critic ends above 45", "[*cartpole[0][1].values()][-1]", 45, 55),
        ("the mistaken one under 30", "[*cartpole[1][1].values()][-1]", 0, 30),
        ("score above 45 out of 50", "min(run[0].recent_return for run in cartpole)", 45, 50),
    ],
    "06": [
        ("the return is above 180", "by_hand", 180, 200),
        (
            "at the same angle there are both colours",
            "steps['action'][(steps['frame'][:, 1] - 0.01).abs() < 0.005].float().mean()",
            0.25,
            0.75,
        ),
        ("levels off under 60", "without_memory.recent_return", 0, 60),
        ("the same network passes 150", "with_memory.recent_return", 150, 200),
        ("Yours has no error", "errors[0].max().item()", 0, 1e-5),
        ("up to the next episode", "errors[1][starts.cumsum(1) > 0].max().item()", 0, 1e-5),
        ("is wrong from there on", "errors[2][starts.cumsum(1) == 0].max().item()", 0, 1e-5),
        ("by more than 0.2", "min(errors[1].max(), errors[2].max()).item()", 0.2, 1),
    ],
    "07": [
        ("barely vary", "max(v[0] / v[-1] for v in variance.values())", 0, 0.05),
        ("inherit the critic's error", "bias[0.4][0]", -0.65, -0.5),
        ("the most variance", "all(v.argmax() == len(v) - 1 for v in variance.values())", 1, 1),
        ("lies between the two ends", "lambdas[best[0.7]]", 0.5, 0.995),
        ("lies between the two ends", "lambdas[best[0.4]]", 0.5, 0.995),
        ("the higher the best", "lambdas[best[0.4]] - lambdas[best[0.7]]", 0.001, 1),
        ("falls far behind in both panels", GAP.format("clean", 0.8, 0), 15, inf),
        ("falls far behind in both panels", GAP.format("noisy", 0.8, 0), 15, inf),
        ("ends as well as 0.8", GAP.format("clean", 0.8, 1), -8, 8),
        ("both master the game", "min(clean[0.8].recent_return, clean[1].recent_return)", 50, 62),
        ("beats both ends", GAP.format("noisy", 0.8, 1), 5, inf),
        ("the agent solves the task", "score", 475, 500),
    ],
    "08": [
        ("the three are alike", "abs(real['no limit'][0] - real['clip'][0])", 0, 1),
        ("the three are alike", "abs(real['no limit'][0] - real['trust region'][0])", 0, 1),
        ("a hundredfold", "surrogate['no limit'][-1] / surrogate['no limit'][0]", 100, inf),
        ("the KL explodes", "kl['no limit'][-1]", 10, inf),
        ("the real return *falls*", "before - real['no limit'][-1]", 1, inf),
        ("at 0.1 or less", "kl['trust region'].max()", 0, 0.100001),
        ("creeps up", "kl['clip'][-1] / kl['clip'][1]", 1, inf),
        ("it stays under 1", "kl['clip'].max()", 0, 1),
        ("close to where it was", "real['clip'][-1] - before", -1.5, 3),
        ("close to where it was", "real['trust region'][-1] - before", -1.5, 3),
        ("ends above -16", "curves['clip'].recent_return", -16, 0),
        ("ends above -16", "curves['trust region'].recent_return", -16, 0),
        ("towards the centre", "paths[:, -1, :2].norm(dim=1).mean()", 0, 0.35),
        ("ahead of A2C", f"{SAFE_RETURN} - curves['A2C'].recent_return", 1, inf),
        ("end behind both", f"{SAFE_RETURN} - curves['no limit'].recent_return", 1, inf),
    ],
    "09": [
        ("grows into the thousands", "values['no target network'].max()", 1000, inf),
        (
            "ends near the truth",
            "values['target network'][-15:].mean() - truth['Steep']",
            -0.4,
            0.4,
        ),
        ("settles too high", "values['plain maximum'][-40:].mean() - truth['Noisy']", 0.3, inf),
        (
            "removes much of the excess",
            "(values['double'][-40:].mean() - truth['Noisy'])"
            " / (values['plain maximum'][-40:].mean() - truth['Noisy'])",
            -0.5,
            0.75,
        ),
        ("only in the twelfth round", "(values['1 step'] < 0.7).nonzero().max() / 5", 11, 11.9),
        ("it arrives in the third", "(values['4 steps'] < 0.7).nonzero().max() / 5", 2, 2.9),
        ("it can avoid the negative reward", "values['any action'][-5:].mean()", -0.5, inf),
        (
            "to find the true value",
            "values['legal actions'][-5:].mean() - truth['Locked']",
            -0.1,
            0.1,
        ),
        ("a return above 0.7", "curve.recent_return", 0.7, 1),
        (
            "leave a multiple of 4",
            "(best_legal(q, legal) + 1 == piles % 4)[piles % 4 > 0].all()",
            1,
            1,
        ),
        ("every move loses", "q[piles % 4 == 0].max()", -inf, -0.5),
    ],
    "10": [
        ("never busy together", MEETINGS.format("Taking turns"), 0, 0),
        ("play the next batch while the learner has this one", MEETINGS.format("Overlap"), 3, 7),
        (
            "the speed of your computer does not",
            "(lambda run: torch.tensor(run(n_workers=0)).sub(torch.tensor("
            "run(n_workers=2, env=lambda: Slow(gym.make(ENV))))).abs().max())"
            "(lambda **how: ddpg('', SEED, 1, 4, lambda *_: None, **how).returns)",
            0,
            0.1,
        ),
        ("worse than doing nothing", "max(v[:5].min() for v in tested.values())", -inf, -32),
        ("a few rounds at most", "(tested[1] < -20).sum() - (tested[0] < -20).sum()", -4, 4),
        ("it ends above -15", "min(tested[0][-1], tested[1][-1])", -15, 0),
        ("it ends above -15", "min(played[0][-1], played[1][-1])", -15, 0),
        ("still below -25 at the end", "played[16][-4:].mean()", -inf, -25),
        ("does improve on such stale steps", "tested[16][16] - tested[16][:4].mean()", 10, inf),
        ("it improves more slowly", "(tested[1] - tested[16]).mean()", 2, inf),
    ],
    "11": [
        ("A full shelf has no rent", "crash['stock'] == len(crash['rents']) == 8", 1, 1),
        ("within 0.2 of every answer", "(probes.learned - probes.exact).abs().max()", 0, 0.2),
        ("`TwoArms` pays nothing", "probes['with the mistake']['TwoArms']", -0.1, 0.1),
        ("comes out too low", "probes['with the mistake']['Forever']", 0, 9.5),
        ("differ by 25 or more", "scores[0.5].max() - scores[0.5].min()", 25, inf),
        ("could support either conclusion", "scores[0.5].max() - scores[1].min()", 0, inf),
        ("p is under 0.05", "p", 0, 0.05),
        ("the interval lies above zero", "low", 0, inf),
        ("neither beats our one-line rule", "baseline - scores[1].mean()", 0, inf),
        ("over half of the comparisons", "[*false_positives.values()][0]", 50, 100),
        ("near the promised 5%", "[*false_positives.values()][1]", 0, 9),
        ("almost never find the real difference", "power[3]", 0, 2),
        ("More runs find it more often", "power[12] - power[5]", 5, 100),
    ],
}
