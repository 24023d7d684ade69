"""The vLLM plug-in, which `mirgen_vllm` loads. Most of its modules import vLLM."""
