"""The entry point of `python -m ropeway`."""

from ropeway.pipelines.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
