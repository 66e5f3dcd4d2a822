"""The built-in tasks on Hugging Face text models."""
