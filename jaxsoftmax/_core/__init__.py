"""Primitives, transformation rules and the extension. Nothing here knows an operator."""
