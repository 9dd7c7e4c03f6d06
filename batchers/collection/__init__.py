"""The caller's side: the batchers, which send requests and assemble the replies into batches."""
