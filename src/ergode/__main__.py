"""`python -m ergode`."""

from ergode.cli import main

main()
