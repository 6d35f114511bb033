"""A transformer language model whose MLPs are MoE layers."""
