"""A whole decoder step as specs, for Llama and Qwen3-MoE. It needs no PyTorch."""
