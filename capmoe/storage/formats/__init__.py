"""Reading GGUF and safetensors files."""
