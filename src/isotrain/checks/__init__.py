"""Proof of the promise: compare, verify and audit."""
