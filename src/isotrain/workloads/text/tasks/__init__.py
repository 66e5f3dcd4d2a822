"""The built-in tasks, one in each file. `config/registry.py` lists them."""
