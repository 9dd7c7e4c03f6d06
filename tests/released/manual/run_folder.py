from batchers import Logger, read_runs

with Logger("runs/mine") as logger:
    logger.add_scalar("train/loss", 0.5, step=100)
table = read_runs("runs")  # every run below that folder, as one pandas DataFrame
assert table["value"].tolist() == [0.5]
