"""Compiles agents and updates to graphs for ONNX Runtime, and checks them against PyTorch."""
