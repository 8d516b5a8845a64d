"""Where config files are looked for, and which file wins if two have the same name."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import SearchPathQuery

from ropeway.errors import UserError

_SHIPPED = Path(__file__).resolve().parent
# The first release's options, which win over a project's files. An option that was added later must
# not win, or a project that already had a file of that name would train something else.
_FIRST_RELEASE = {
    ".": "config",
    "dataset": "cifar10 cifar100 csv digits fashion_mnist idx image_folder mnist npz synthetic",
    "device": "ascend auto cpu gpu interpreter mindspore_cpu openvino tpu",
    "experiment": "lenet_broadcast lenet_data_parallel lenet_mnist quickstart_mlp "
    "resnet50_inference resnet_block transfer",
    "launcher": "local ray slurm",
    "model": "lenet5 mlp mobilenet_v2 resnet18 resnet20 resnet50 resnet_block",
    "optimizer": "adam adamw momentum sgd",
    "parallel": "data single",
    "pipeline": "audit benchmark evaluate export finetune gate parity predict register release "
    "train",
    "schedule": "constant cosine step",
    "sweep": "grid random tpe",
    "tracking": "local server",
}


class SearchPath:
    """The config folders by priority: those from flags, Ropeway's own, and the project's `conf`.

    As an exception, a project's file wins over a shipped option that is newer than the first
    release.
    """

    def __init__(self, folders: Iterable[str]) -> None:
        self.for_hydra = create_config_search_path("pkg://ropeway.conf")
        self.hidden: set[str] = set()  # the project's files that a shipped one wins over
        self.has_own_files = False
        self._links: tempfile.TemporaryDirectory[str] | None = None
        project = Path("conf").resolve()
        if project.is_dir() and project != _SHIPPED:
            self._add_project(project)
        for folder in folders:
            if not Path(folder).is_dir():
                raise UserError(f"The config folder {folder} does not exist. Check its path.")
            first = SearchPathQuery("newer" if self._links else "main")
            self.for_hydra.prepend("user", f"file://{Path(folder).resolve()}", first)
            self.has_own_files = True

    def _add_project(self, project: Path) -> None:
        self.for_hydra.append("project", f"file://{project}", SearchPathQuery("main"))
        self.has_own_files = True
        files = [file.relative_to(project) for file in project.rglob("*.yaml")]
        clashing = [name for name in files if (_SHIPPED / name).exists()]
        self.hidden = {
            str(x) for x in clashing if x.stem in _FIRST_RELEASE.get(str(x.parent), "").split()
        }
        if newer := [name for name in clashing if str(name) not in self.hidden]:
            # Hydra ranks whole folders, so these files get a folder of their own.
            self._links = tempfile.TemporaryDirectory()
            for name in newer:
                (link := self._links.name / name).parent.mkdir(exist_ok=True)
                link.symlink_to(project / name)
            self.for_hydra.prepend("newer", f"file://{self._links.name}", SearchPathQuery("main"))
