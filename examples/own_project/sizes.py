from ropeway import DatasetConfig, Run, load_dataset


class Sizes:
    """A stage names the config sections that it wants, and makes its checks when it is built."""

    def __init__(self, dataset: DatasetConfig) -> None:
        self.data = load_dataset(dataset)
        self.plan = self.data.plan()

    def run(self, run: Run) -> dict[str, float]:
        results = {f"sizes/{name}": len(split) for name, split in self.data.splits.items()}
        run.metrics(results)
        return dict(results)
