"""`python -m mirgen`."""

from mirgen.cli import main

if __name__ == "__main__":
    main()
