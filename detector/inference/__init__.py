"""From a model's output to detections, metrics and ONNX."""
