"""What gets attacked: a frozen path, several at once, a random model, a module or an ONNX file."""
