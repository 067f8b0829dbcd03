"""Reading the models of Hugging Face, from a folder or from its hub."""
