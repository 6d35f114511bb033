"""Products with quantized matrices on a CPU."""
