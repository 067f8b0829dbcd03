"""`python -m smoothjax`."""

from smoothjax._cli import main

if __name__ == "__main__":
    main()
