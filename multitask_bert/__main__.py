"""The installed `multitask-bert` command."""

from multitask_classifier import main

if __name__ == "__main__":
    main()
