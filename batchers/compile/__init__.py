"""Compiles an agent to an ONNX graph, runs it in ONNX Runtime, and checks it against PyTorch."""
