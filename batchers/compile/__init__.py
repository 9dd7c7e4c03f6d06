"""Graphs for ONNX Runtime: tracing, translation, sessions, and the checks against PyTorch."""
