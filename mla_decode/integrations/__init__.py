"""Adapters for engines. Each uses the public API alone, and only it imports its engine."""
