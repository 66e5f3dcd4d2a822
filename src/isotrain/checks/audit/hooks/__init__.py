"""Hooks that record what the script does, and shorten its run.

Their patches are never undone, so only `process.main` installs them, in a throwaway process.
"""
