"""A budget that many runs draw on, kept in a folder of a shared file system."""
