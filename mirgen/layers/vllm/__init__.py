"""The vLLM plug-in, which `mirgen_vllm` loads. Importing its modules imports vLLM."""
