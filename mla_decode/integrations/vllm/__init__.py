"""The vLLM plugin. Only its backends' names are public."""
