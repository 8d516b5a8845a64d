"""Run Ropeway from a checkout: `python run.py --help`."""

from ropeway.pipelines.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
