"""Sample paths of a process."""
