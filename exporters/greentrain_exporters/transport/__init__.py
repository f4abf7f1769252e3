"""How metrics leave the node: an HTTP server, HTTP clients, and files that others poll."""
