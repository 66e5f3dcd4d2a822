"""Helpers for this process and its files: signals, logs, memory and scratch folders."""
