"""The SGLang plugin. Only its backend's name is public."""
