"""The caller's side: the batchers, which send requests and make batches of the replies."""
