"""Views of a result: for the terminal, and as a page."""
