"""Hooks that run in the script's own processes. They record and steer, and judge nothing."""
