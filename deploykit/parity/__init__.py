"""Nothing is trusted: every graph is compared with the reference."""
