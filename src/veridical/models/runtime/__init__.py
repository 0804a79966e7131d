"""Runs torch networks on a device: batching, precision, CUDA graphs and OpenVINO."""
