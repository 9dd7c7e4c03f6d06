from batchers.agents import evaluate, load_agent, ppo, resume

folder = ppo.train(ppo.Config("CartPole-v1", steps=2000, n_workers=0))
resume(folder, steps=4000)
print(evaluate(folder, episodes=10, n_workers=0))
agent = load_agent(folder, "best")
