"""From a row of chat data to the tokens that a model learns."""
