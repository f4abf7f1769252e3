"""AMD GPUs, through AMD SMI or sysfs."""
