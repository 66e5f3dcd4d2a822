"""Hugging Face models: fetch, build, adapt and generate."""
