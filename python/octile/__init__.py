"""Octile quantizes ONNX models to INT8 and runs them."""
