"""Adapters for training code written with Accelerate, transformers.Trainer or Lightning."""
