"""What is trained: a built-in text task, or a user's own module, dataset and loss."""
