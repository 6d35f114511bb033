"""CPU kernels for quantized matrices."""
