"""From a decoded image to a model's input, and what that input costs."""
