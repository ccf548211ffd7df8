"""`python -m iterqa_fast`, which is also how torchrun starts the command line."""

from iterqa_fast.cli import main

if __name__ == "__main__":
    main()
