"""Several runs side by side, with each joule counted once."""
