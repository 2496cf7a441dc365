"""The paper's datasets, read from their published layouts."""

import io
import os
import tarfile
import textwrap
from abc import ABC, abstractmethod
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Literal

from everlearn.data.directory_tree import Directory
from everlearn.data.image_folder import list_classes
from everlearn.data.types import DataSource, Example, Split, SplitIndex
from everlearn.errors import DataError, SettingsError

AircraftLabels = Literal["variant", "family", "manufacturer"]

AIRCRAFT_CLASS_FILES = {
    "variant": "variants.txt",
    "family": "families.txt",
    "manufacturer": "manufacturers.txt",
}
AIRCRAFT_BANNER_HEIGHT = 20  # Every image has a copyright banner at the bottom.
# The devkit's own cars_test_annos.mat has boxes but no labels.
CARS_ANNOTATION_FILES = {
    "train": "devkit/cars_train_annos.mat",
    "test": "cars_test_annos_withlabels.mat",
}
IMAGENET_DEVKIT = "ILSVRC2012_devkit_t12"
VALIDATION_DIRECTORIES = ("val", "ILSVRC2012_img_val")
FIRST_AND_LAST_WNID = ("n01440764", "n15075141")


def _is_accessible(path: Path) -> bool:
    """Return whether `path` exists, and false if a parent directory denies access."""
    return os.access(path, os.F_OK)


class OfficialDataset(ABC):
    """A published dataset with the paper's training and test split. It has no `val` split."""

    name: ClassVar[str]
    title: ClassVar[str]
    official_directory: ClassVar[str]
    """Its path under a root that holds several datasets; torchvision's, where that has one."""
    marker_files: ClassVar[tuple[str, ...]]
    """Files of which any one identifies the dataset."""
    train_directory: ClassVar[str]
    layout: ClassVar[str]
    """The expected contents of its directory, for error messages."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @property
    def description(self) -> str:
        """The title of the dataset."""
        return self.title

    def list_split(self, split: Split) -> SplitIndex | None:
        """List `split`, or raise DataError if an index file is missing or damaged."""
        if split == "val":
            return None
        try:
            return self._read_split(split)
        except DataError:
            raise
        except Exception as error:  # SciPy and torchvision raise many types on damaged files
            problem = f"An index file can't be read ({type(error).__name__}: {error})"
            raise self.make_layout_error(problem, self.directory) from error

    @abstractmethod
    def _read_split(self, split: Split) -> SplitIndex | None:
        """List `train` or `test` from the index files."""

    @classmethod
    def find_directory(cls, path: Path) -> Path | None:
        """Return the dataset's directory, `path` or its official name below `path`, or None."""
        parts = Path(cls.official_directory).parts
        candidates = (path.joinpath(*parts[start:]) for start in range(len(parts) + 1))
        return next(filter(cls.matches_directory, candidates), None)

    @classmethod
    def matches_directory(cls, directory: Path) -> bool:
        """Return whether `directory` contains one of `marker_files`."""
        return any(_is_accessible(directory / marker) for marker in cls.marker_files)

    @classmethod
    def download(cls, root: Path) -> None:
        """Download the dataset into `root`, or raise DataError if that is unsupported."""
        problem = f"{cls.title} can't be downloaded automatically"
        raise cls.make_layout_error(problem, root / cls.official_directory)

    @classmethod
    def make_layout_error(cls, problem: str, directory: Path) -> DataError:
        """Return an error that states `problem` and the expected contents of `directory`."""
        layout = textwrap.indent(textwrap.dedent(cls.layout).strip(), "    ")
        return DataError(f"{problem}. For {cls.title}, {directory} should contain:\n\n{layout}")

    @classmethod
    def _require_scipy(cls) -> None:
        if find_spec("scipy") is None:
            raise DataError(f"{cls.title} needs SciPy: pip install 'everlearn[datasets]'")

    def _require_files(self, *names: str) -> None:
        for name in names:
            if not (self.directory / name).exists():
                raise self.make_layout_error(f"{self.directory / name} is missing", self.directory)

    def _read_lines(self, name: str) -> list[str]:
        self._require_files(name)
        lines = (self.directory / name).read_text(encoding="utf-8-sig").splitlines()
        return [line.strip() for line in lines if line.strip()]

    def _list_with_torchvision(
        self, dataset_class: type, *, banner_height: int = 0, **options: Any
    ) -> list[Example]:
        """List images with a torchvision dataset class, without opening any."""

        def list_examples(root: Path) -> list[Example]:
            dataset = dataset_class(root, loader=Path, **options)
            official_path = root / self.official_directory
            return [
                Example(
                    self.directory / path.relative_to(official_path),
                    dataset.classes[index],
                    banner_height,
                )
                for path, index in dataset
            ]

        depth = len(Path(self.official_directory).parts)
        directory = self.directory.absolute()
        if directory.match(self.official_directory):
            return list_examples(directory.parents[depth - 1])
        # torchvision requires the official directory name, so a renamed one gets a symlink.
        with TemporaryDirectory() as root:
            link = Path(root, self.official_directory)
            link.parent.mkdir(exist_ok=True)
            link.symlink_to(directory, target_is_directory=True)
            return list_examples(Path(root))


class Scenes(OfficialDataset):
    """MIT Indoor 67, with its published lists of training and test images."""

    name = "scenes"
    title = "MIT Indoor 67"
    official_directory = "indoorCVPR_09"
    marker_files = ("TrainImages.txt", "TestImages.txt")
    train_directory = "Images"
    layout = """
        Images/<class>/    from indoorCVPR_09.tar
        TrainImages.txt    published beside the archive
        TestImages.txt     published beside the archive
    """

    def _read_split(self, split: Split) -> SplitIndex:
        self._require_files("Images")
        # The archive holds more than twice as many images as the two lists name.
        files = self._read_lines("TrainImages.txt" if split == "train" else "TestImages.txt")
        examples = [Example(self.directory / "Images" / file, file.split("/")[0]) for file in files]
        return SplitIndex(examples, [])


class Birds(OfficialDataset):
    """CUB-200-2011, with its published training and test split."""

    name = "birds"
    title = "CUB-200-2011"
    official_directory = "CUB_200_2011"
    marker_files = ("image_class_labels.txt",)
    train_directory = "images"
    layout = """
        images/<class>/           all from CUB_200_2011.tgz
        images.txt
        classes.txt
        image_class_labels.txt
        train_test_split.txt
    """

    def _read_split(self, split: Split) -> SplitIndex:
        self._require_files("images")
        class_names = self._read_table("classes.txt")
        class_ids = self._read_table("image_class_labels.txt")
        is_training = self._read_table("train_test_split.txt")
        examples = [
            Example(self.directory / "images" / file, class_names[class_ids[image_id]])
            for image_id, file in self._read_table("images.txt").items()
            if (is_training[image_id] == "1") == (split == "train")
        ]
        return SplitIndex(examples, [])

    def _read_table(self, name: str) -> dict[str, str]:
        return dict(line.split(maxsplit=1) for line in self._read_lines(name))


class Flowers(OfficialDataset):
    """Oxford Flowers 102, whose train and val splits together are the training split."""

    name = "flowers"
    title = "Oxford Flowers 102"
    official_directory = "flowers-102"
    marker_files = ("setid.mat", "imagelabels.mat")
    train_directory = "jpg"
    layout = """
        jpg/               from 102flowers.tgz
        imagelabels.mat    published beside the archive
        setid.mat          published beside the archive
    """

    def _read_split(self, split: Split) -> SplitIndex:
        self._require_files("jpg", *self.marker_files)
        self._require_scipy()
        from torchvision.datasets import Flowers102

        parts = ("train", "val") if split == "train" else ("test",)
        examples = [
            example
            for part in parts
            for example in self._list_with_torchvision(Flowers102, split=part)
        ]
        return SplitIndex(examples, [])

    @classmethod
    def download(cls, root: Path) -> None:
        """Download the dataset into `root` with torchvision."""
        cls._require_scipy()
        from torchvision.datasets import Flowers102

        Flowers102(root, download=True)


class Aircraft(OfficialDataset):
    """FGVC-Aircraft, whose train and val splits together are the training split."""

    name = "aircraft"
    title = "FGVC-Aircraft"
    official_directory = "fgvc-aircraft-2013b/data"
    marker_files = tuple(f"images_{level}_train.txt" for level in AIRCRAFT_CLASS_FILES)
    train_directory = "images"
    layout = """
        images/                    all from data/ in fgvc-aircraft-2013b.tar.gz
        images_<level>_train.txt   where <level> is variant, family or manufacturer
        images_<level>_val.txt
        images_<level>_test.txt
        variants.txt, families.txt, manufacturers.txt
    """

    def __init__(self, directory: Path, labels: AircraftLabels = "variant") -> None:
        if labels not in AIRCRAFT_CLASS_FILES:
            choices = ", ".join(AIRCRAFT_CLASS_FILES)
            raise SettingsError(f"aircraft_labels must be one of {choices}, got {labels!r}.")
        super().__init__(directory)
        self.labels = labels

    @property
    def description(self) -> str:
        """The title and the annotation level."""
        return f"{self.title}, {self.labels} labels"

    def _read_split(self, split: Split) -> SplitIndex:
        parts = ("train", "val") if split == "train" else ("test",)
        return SplitIndex([example for part in parts for example in self._read_part(part)], [])

    def _read_part(self, part: str) -> list[Example]:
        self._require_files(
            "images", AIRCRAFT_CLASS_FILES[self.labels], f"images_{self.labels}_{part}.txt"
        )
        from torchvision.datasets import FGVCAircraft

        return self._list_with_torchvision(
            FGVCAircraft,
            split=part,
            annotation_level=self.labels,
            banner_height=AIRCRAFT_BANNER_HEIGHT,
        )

    @classmethod
    def download(cls, root: Path) -> None:
        """Download the dataset into `root` with torchvision."""
        from torchvision.datasets import FGVCAircraft

        FGVCAircraft(root, download=True)


class Cars(OfficialDataset):
    """Stanford Cars, with the separately published test labels."""

    name = "cars"
    title = "Stanford Cars"
    official_directory = "stanford_cars"
    marker_files = ("devkit/cars_meta.mat", *CARS_ANNOTATION_FILES.values())
    train_directory = "cars_train"
    layout = """
        cars_train/                       from cars_train.tgz
        cars_test/                        from cars_test.tgz
        devkit/cars_meta.mat              from car_devkit.tgz
        devkit/cars_train_annos.mat       from car_devkit.tgz
        cars_test_annos_withlabels.mat    published on its own; it goes beside devkit/
    """

    def _read_split(self, split: Split) -> SplitIndex:
        self._require_files(f"cars_{split}", "devkit/cars_meta.mat", CARS_ANNOTATION_FILES[split])
        self._require_scipy()
        from torchvision.datasets import StanfordCars

        return SplitIndex(self._list_with_torchvision(StanfordCars, split=split), [])


class ImageNet(OfficialDataset):
    """ILSVRC 2012, whose validation images are the test split."""

    name = "imagenet"
    title = "ImageNet (ILSVRC 2012)"
    official_directory = "ILSVRC2012"
    marker_files = (IMAGENET_DEVKIT, f"{IMAGENET_DEVKIT}.tar.gz", "ILSVRC2012_img_val")
    train_directory = "train"
    layout = f"""
        val/                     from ILSVRC2012_img_val.tar, flat or sorted into <wnid>/
        {IMAGENET_DEVKIT}/   or its .tar.gz; needed only where val/ is flat
        train/<wnid>/            optional
    """

    @classmethod
    def matches_directory(cls, directory: Path) -> bool:
        """Return whether `directory` contains a marker file, or val/ sorted by wnid."""
        # Subsets such as Imagenette have wnid directories too, and are ordinary tasks.
        is_sorted = all(_is_accessible(directory / "val" / wnid) for wnid in FIRST_AND_LAST_WNID)
        return super().matches_directory(directory) or is_sorted

    def _read_split(self, split: Split) -> SplitIndex | None:
        if split == "train":
            train = self.directory / "train"
            return list_classes(Directory(train)) if train.is_dir() else None

        name = next(
            (name for name in VALIDATION_DIRECTORIES if (self.directory / name).is_dir()), "val"
        )
        self._require_files(name)
        images = Directory(self.directory / name)
        if images.subdirectories:
            return list_classes(images)
        examples = [
            Example(images.path / f"ILSVRC2012_val_{index:08}.JPEG", wnid)
            for index, wnid in enumerate(self._read_validation_wnids(), start=1)
        ]
        return SplitIndex(examples, [])

    def _read_validation_wnids(self) -> list[str]:
        self._require_scipy()
        from scipy.io import loadmat

        # The devkit's class ids are in no model's order. meta.mat maps them to wnids.
        meta_file = io.BytesIO(self._read_devkit_file("meta.mat"))
        synsets = loadmat(meta_file, squeeze_me=True)["synsets"]
        wnids = dict(zip(synsets["ILSVRC2012_ID"], synsets["WNID"], strict=True))
        class_ids = self._read_devkit_file("ILSVRC2012_validation_ground_truth.txt").split()
        return [wnids[int(class_id)] for class_id in class_ids]

    def _read_devkit_file(self, name: str) -> bytes:
        member = f"{IMAGENET_DEVKIT}/data/{name}"
        archive = self.directory / f"{IMAGENET_DEVKIT}.tar.gz"
        if archive.is_file() and not (self.directory / member).exists():
            with tarfile.open(archive) as devkit:
                if file := devkit.extractfile(member):
                    return file.read()
        self._require_files(member)
        return (self.directory / member).read_bytes()


OFFICIAL_DATASETS: dict[str, type[OfficialDataset]] = {
    dataset_class.name: dataset_class
    for dataset_class in (Scenes, Birds, Flowers, Aircraft, Cars, ImageNet)
}


def detect_official(path: Path) -> DataSource | None:
    """Return the official dataset at or below `path`, or None if there is none."""
    sources = [
        dataset_class(directory)
        for dataset_class in OFFICIAL_DATASETS.values()
        if (directory := dataset_class.find_directory(path))
    ]
    if _is_accessible(path / "train"):
        # Index files are often left beside images that have since been sorted into directories.
        sources = [
            source for source in sources if (source.directory / source.train_directory).is_dir()
        ]
    if len(sources) > 1:
        directories = ", ".join(str(source.directory) for source in sources)
        raise DataError(f"{path} contains several datasets. Pass one of them: {directories}")
    return sources[0] if sources else None


def open_official(
    name: str, root: Path, *, download: bool = False, aircraft_labels: AircraftLabels = "variant"
) -> DataSource:
    """Open an official dataset as a source.

    Args:
        name: A key of `OFFICIAL_DATASETS`.
        root: The directory that contains the dataset, under its official name or `name`.
        download: Download a missing dataset into `root`, if torchvision supports that.
        aircraft_labels: The annotation level of FGVC-Aircraft.

    Raises:
        SettingsError: If `name` or `aircraft_labels` is unknown.
        DataError: If the dataset is missing, or its download fails.
    """
    if name not in OFFICIAL_DATASETS:
        raise SettingsError(
            f"Unknown dataset {name!r}. Choose from {', '.join(OFFICIAL_DATASETS)}."
        )
    dataset_class = OFFICIAL_DATASETS[name]
    directory = dataset_class.find_directory(root) or dataset_class.find_directory(root / name)
    if directory is None and download:
        try:
            dataset_class.download(root)
        except (OSError, RuntimeError) as error:
            problem = f"Downloading {dataset_class.title} failed: {error}"
            raise dataset_class.make_layout_error(
                problem, root / dataset_class.official_directory
            ) from error
        directory = dataset_class.find_directory(root)
    if directory is None:
        raise dataset_class.make_layout_error(
            f"{dataset_class.title} is not in {root}", root / dataset_class.official_directory
        )
    return (
        Aircraft(directory, aircraft_labels)
        if dataset_class is Aircraft
        else dataset_class(directory)
    )
