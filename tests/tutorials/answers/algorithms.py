"""Whole algorithms, unlike the assignments' solutions, with a switch for each usual mistake.

They use no batcher. `share` is the part of the budget to play: most mistakes show early.
"""

import copy
import random
from collections import defaultdict

import numpy as np
import torch
from torch import nn


def is_final(terminated, truncated, bug):
    """Whether nothing is added to a step's reward."""
    return {
        "never final": False,
        "always final": True,
        "done": terminated or truncated,
        "truncation wins": terminated and not truncated,
    }.get(bug, terminated)


def rate(gamma, bug):
    return {"own gamma": 0.99, "gamma twice": gamma**2}.get(bug, gamma)


def paid(reward, gamma, bug):
    changed = {"no reward": 0.0, "discounted": gamma * reward, "scaled": (1 - gamma) * reward}
    return changed.get(bug, reward)


def tabular(make_env, total_steps, gamma, seed, bug=None, share=1):
    """A dict of lists, a constant epsilon, and a step size for each entry."""
    env, rng = make_env(), random.Random(seed)
    actions = range(env.action_space.n)
    q, visits = defaultdict(lambda: [0.0 for _ in actions]), defaultdict(int)
    if bug == "one row":
        q = [q[0]] * env.observation_space.n
    elif bug == "integers":
        q = np.full((env.observation_space.n, len(actions)), 0)
    epsilon = 0.01 if bug == "careful sarsa" else 0.3

    def choose(state):
        if bug == "greedy":
            return q[state].index(max(q[state]))
        best = [action for action in actions if q[state][action] == max(q[state])]
        return rng.choice(actions if rng.random() < epsilon else best)

    state, _ = env.reset(seed=seed)
    for _ in range(int(share * total_steps)):
        action = choose(state)
        after, reward, terminated, truncated, _ = env.step(action)
        following = env.reset()[0] if terminated or truncated else after
        future = max(q[following if bug == "reset frame" else after])
        if bug in ("sarsa", "careful sarsa"):
            future = q[after][choose(after)]
        elif bug == "maximum from 0":
            future = max(0, future)
        elif bug == "argmax":
            future = np.argmax(q[after])
        elif bug == "whole maximum":
            future = max(map(max, q.values()))
        target = paid(reward, gamma, bug)
        if not is_final(terminated, truncated, bug):
            target += rate(gamma, bug) * future
        row = q[after if bug == "next state" else state]
        visits[state, action] += 1
        step_size = {"overwrite": 1, "timid": 0.0005}.get(bug, 20 / (40 + visits[state, action]))
        for each in actions if bug == "all actions" else [action]:
            row[each] += step_size * (target - row[each])
        if bug != "stays":
            state = following
    return q


class Envs:
    """Several environments in step, which start again when they end."""

    def __init__(self, make_env, n, seed, gamma, bug):
        self.envs, self.gamma, self.bug = [make_env() for _ in range(n)], gamma, bug
        self.frames = [env.reset(seed=n * seed + i)[0] for i, env in enumerate(self.envs)]
        self.sizes = len(self.frames[0]), self.envs[0].action_space.n

    def look(self):
        return torch.from_numpy(np.array(self.frames))

    def step(self, actions):
        """frame, action, reward, next frame, discount and done, with a row per environment."""
        rows, bug = [], self.bug
        for i, (env, action) in enumerate(zip(self.envs, actions.tolist(), strict=True)):
            frame = self.frames[i]
            after, reward, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
            self.frames[i] = env.reset()[0] if done else after
            after = self.frames[i] if bug == "reset frame" else after
            discount = rate(self.gamma, bug) * (not is_final(terminated, truncated, bug))
            reward = np.float32(paid(reward, self.gamma, bug))
            rows.append((frame, action, reward, after, np.float32(discount), done))
        return [torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)]


def network(n_in, n_out, width=32):
    layers = nn.Linear(n_in, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(width, n_out))


def actor_critic(make_env, total_steps, gamma, seed, bug=None, share=1, n_steps=5):
    """Returns of up to `n_steps` rewards, RMSprop, and clipped gradients."""
    torch.manual_seed(seed)
    envs = Envs(make_env, 100 // n_steps, seed, gamma, bug)
    actor, critic = network(*envs.sizes), network(envs.sizes[0], 1)
    groups = [{"params": actor.parameters()}, {"params": critic.parameters()}]
    optimizer = torch.optim.RMSprop(groups, alpha=0.9)
    n_updates = int(share * total_steps / 100)
    for update in range(n_updates):
        with torch.no_grad():
            played = [
                envs.step(actor(envs.look()).softmax(-1).multinomial(1)[:, 0])
                for _ in range(n_steps)
            ]
        frame, action, reward, after, discount, done = map(torch.stack, zip(*played, strict=True))
        value, next_value = critic(frame)[..., 0], critic(after)[..., 0]
        returns = [next_value[-1]]
        for t in reversed(range(n_steps)):
            returns.append(reward[t] + discount[t] * next_value[t].where(done[t], returns[-1]))
        target = torch.stack(returns[:0:-1])
        target = target if bug == "moving target" else target.detach()
        advantage = (reward if bug == "myopic" else target) - value
        advantage = advantage if bug == "moving advantage" else advantage.detach()
        log_prob = actor(frame).log_softmax(-1).gather(-1, action[..., None])[..., 0]
        sign = {"sign": 1, "no actor": 0}.get(bug, -1)
        error = value.reshape(-1, 1) - target.flatten() if bug == "broadcast" else value - target
        optimizer.zero_grad()
        (sign * (advantage * log_prob).mean() + 0.5 * error.square().mean()).backward()
        for group, first_rate in zip(optimizer.param_groups, [0.002, 0.01], strict=True):
            group["lr"] = first_rate * (1 - update / n_updates)
            nn.utils.clip_grad_norm_(group["params"], 1)
        optimizer.step()
    return actor, lambda frames: critic(frames)[:, 0]


def by_episode(make_env, total_steps, gamma, seed, bug=None, n_steps=20):
    """One environment, an optimizer for each network, and outputs that are kept from acting.

    Its advantage is not detached. That does no harm: the critic's gradient is cleared afterwards.
    """
    torch.manual_seed(seed)
    env = make_env()
    sizes = env.observation_space.shape[0], env.action_space.n
    actor, critic = network(*sizes), network(sizes[0], 1)
    optimizers = [torch.optim.Adam(net.parameters(), 0.002) for net in (actor, critic)]
    frame, steps = torch.tensor(env.reset(seed=seed)[0]), []
    for _ in range(total_steps):
        policy = torch.distributions.Categorical(logits=actor(frame), validate_args=False)
        action = policy.sample()
        after, reward, terminated, truncated, _ = env.step(action.item())
        score = policy.probs[action] if bug == "probability" else policy.log_prob(action)
        steps.append((frame, score, reward))
        frame = torch.tensor(after)
        if terminated or truncated or len(steps) == n_steps:
            is_cut = terminated or (bug == "no bootstrap" and not truncated)
            returns = [critic(frame) * (not is_cut)]
            frames, scores, rewards = zip(*steps, strict=True)
            for reward in reversed(rewards):
                returns.append(reward + gamma * returns[-1])
            target, value = torch.cat(returns[:0:-1]), critic(torch.stack(frames))[:, 0]
            advantage = target if bug == "no baseline" else target - value
            target = target if bug == "moving target" else target.detach()
            losses = -(advantage * torch.stack(scores)).sum(), (value - target).square().mean()
            for optimizer, loss in zip(optimizers, losses, strict=True):
                optimizer.zero_grad()
                loss.backward(retain_graph=True)
                optimizer.step()
            steps = []
        if terminated or truncated:
            frame = torch.tensor(env.reset()[0])
    return actor, critic


def ppo(make_env, total_steps, gamma, seed, bug=None):
    """A shared trunk with one head, GAE, scaled rewards, and epochs of normalised minibatches."""
    torch.manual_seed(seed)
    envs, scale = Envs(make_env, 8, seed, gamma, bug), 0.25
    both = network(envs.sizes[0], envs.sizes[1] + 1)
    nn.init.orthogonal_(both[-1].weight[:-1], 0.01)
    optimizer = torch.optim.AdamW(both.parameters(), 0.003)

    def actor(frames):
        return both(frames)[..., :-1].log_softmax(-1)

    for _ in range(total_steps // 256):
        with torch.no_grad():
            played = [envs.step(actor(envs.look()).exp().multinomial(1)[:, 0]) for _ in range(32)]
            frame, action, reward, after, discount, done = map(
                torch.stack, zip(*played, strict=True)
            )
            value, next_value = both(frame)[..., -1], both(after)[..., -1]
            if bug == "no bootstrap":
                next_value[-1] = 0
            advantage = scale * reward + discount * next_value - value
            for t in reversed(range(31)):
                advantage[t] += 0.95 * discount[t] * ~done[t] * advantage[t + 1]
            old = actor(frame).gather(-1, action[..., None])[..., 0]
        data = [x.flatten(0, 1) for x in (frame, action, old, advantage, value + advantage)]
        for rows in (rows for _ in range(3) for rows in torch.randperm(256).chunk(2)):
            frame, action, old, advantage, target = (x[rows] for x in data)
            advantage = target if bug == "no baseline" else advantage
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            policy = torch.distributions.Categorical(logits=actor(frame))
            ratio = (policy.log_prob(action) - old).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
            loss = nn.functional.huber_loss(both(frame)[:, -1], target)
            optimizer.zero_grad()
            (loss - (gain + 0.01 * policy.entropy()).mean()).backward()
            nn.utils.clip_grad_norm_(both.parameters(), 0.5)
            optimizer.step()
    return actor, lambda frames: both(frames)[:, -1] / scale


def dqn(make_env, total_steps, gamma, seed, bug=None, share=1):
    """Double Q-learning, the Huber loss, a slow target network, and a constant epsilon."""
    torch.manual_seed(seed)
    envs = Envs(make_env, 16, seed, gamma, bug)
    q = network(*envs.sizes, width=64)
    if bug == "last ReLU":
        nn.init.ones_(q[-1].bias)  # so that it starts alive
        q.append(nn.ReLU())
    slow, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), fused=True)
    slow = q if bug == "alias" else slow
    n_updates, memory = int(share * total_steps / 16), None
    for update in range(n_updates):
        with torch.no_grad():
            greedy = q(envs.look()).argmax(-1)
        explores = torch.rand(16) < 0.3
        new = envs.step(torch.randint(envs.sizes[1], (16,)).where(explores, greedy))
        memory = memory or [part.new_empty(n_updates, *part.shape) for part in new]
        for kept, part in zip(memory, new, strict=True):
            kept[update] = part
        some = torch.randint(16 * (update + 1), (128,))
        some = some % 16 + 16 * update if bug == "no replay" else some
        frame, action, reward, after, discount, _ = (kept.flatten(0, 1)[some] for kept in memory)
        with torch.set_grad_enabled(bug == "moving target"):
            later = (q if bug == "moving target" else slow)(after)
            future = later.gather(1, q(after).argmax(1, keepdim=True))[:, 0]
        future = later.mean(1) if bug == "mean" else future
        target, taken = reward + discount * future, q(frame).gather(1, action[:, None])
        if bug == "broadcast":
            loss = (taken - target).square().mean()
        else:
            loss = nn.functional.huber_loss(taken[:, 0], target)
        optimizer.param_groups[0]["lr"] = 0.005 * (1 - update / n_updates)
        if bug != "no zero_grad":
            optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        with torch.no_grad():
            for old, latest in zip(slow.parameters(), q.parameters(), strict=True):
                old.lerp_(latest, 0 if bug == "never updated" else 0.1)
    return q
