"""A run's preprocessing and model as one ONNX file. Its modules need the extra `onnx`, so they are loaded on use."""
