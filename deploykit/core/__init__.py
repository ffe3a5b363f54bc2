"""The vocabulary that every other layer shares. Nothing here does any work."""
