"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando)."""

from pathlib import Path

from ropeway.errors import UserError
from ropeway.pipelines.data.readers import idx
from ropeway.pipelines.data.readers.files.download import Download
from ropeway.pipelines.data.source import Source

FILES = {
    ("train", "inputs"): "train-images-idx3-ubyte.gz",
    ("train", "labels"): "train-labels-idx1-ubyte.gz",
    ("test", "inputs"): "t10k-images-idx3-ubyte.gz",
    ("test", "labels"): "t10k-labels-idx1-ubyte.gz",
}
DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def _checksums(*md5: str) -> dict[str, str]:
    return {file: f"md5:{digest}" for file, digest in zip(FILES.values(), md5, strict=True)}


MNIST = Download(
    "mnist",
    (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
    ),
    _checksums(
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
)
FASHION_MNIST = Download(
    "fashion_mnist",
    (
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ),
    _checksums(
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
)
GARMENTS = (
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
)


def mnist(path: Path | None) -> Source:
    """Reads MNIST from a folder of IDX files, which are downloaded if `path` is None."""
    return _read(path or MNIST.fetch(), tuple("0123456789"))


def fashion_mnist(path: Path | None) -> Source:
    """Reads Fashion-MNIST from `path`, or else from Debian's package or a download."""
    if path is None and DEBIAN_FASHION_MNIST.is_dir():
        path = DEBIAN_FASHION_MNIST
    return _read(path or FASHION_MNIST.fetch(), GARMENTS)


def _read(folder: Path, class_names: tuple[str, ...]) -> Source:
    # No checksum here: a user's copy, like Debian's, may have been recompressed.
    files = idx.find(folder)
    if missing := [name for key, name in FILES.items() if key not in files]:
        raise UserError(
            f"dataset.path={folder} lacks {' and '.join(missing)}. Put them there, "
            "or use dataset=idx to split the files that are there."
        )
    return idx.read_source(files, str(folder), class_names)
