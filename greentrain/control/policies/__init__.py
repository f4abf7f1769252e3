"""One module or folder for each policy. None imports another; `controller` ranks them."""
