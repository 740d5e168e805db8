"""The command line: `python main.py --config=configs/mlm_base.py`, or `python main.py --help`."""

from mlm.cli import main

if __name__ == "__main__":
    main()
