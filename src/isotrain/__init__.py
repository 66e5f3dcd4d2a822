"""Train Hugging Face models on any number of workers and get the same model."""
