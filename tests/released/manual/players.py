from pettingzoo.classic import tictactoe_v3

from batchers import EpisodeBatcher, env_spaces
from batchers.agents import ActorCritic

agent = ActorCritic(*env_spaces(tictactoe_v3.env))  # it keeps to the observation's action mask
with EpisodeBatcher(agent, tictactoe_v3.env) as batcher:
    batch = batcher.collect(10)
assert batch.info["player"].tolist() == [0, 1] * 10
assert batch["_reward"].sum() == 0  # a loser's last move carries the loss
