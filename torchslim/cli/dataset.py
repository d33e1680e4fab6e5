"""Build TFRecords from folders, lists, annotations or a public dataset."""

from collections.abc import Sequence

from torchslim.cli.flags import Flags
from torchslim.cli.printing import show, show_table
from torchslim.errors import UsageError
from torchslim.settings.data import BuildSettings


def run(argv: Sequence[str]) -> None:
    flags = Flags("dataset SRC DST [flags]", __doc__, argv)
    flags.add_argument(
        "paths",
        metavar="SRC DST",
        nargs="*",
        help="a folder, list or annotation file, flowers, cifar10 or mnist; then the output",
    )
    flags.add_settings(BuildSettings)
    flags.add_flag(flags, "dataset_dir", str, "DST, as slim spells it; --dataset_name can be SRC")
    flags.accept_slims_cluster_flags()
    given = flags.parse()
    paths = [*given.pop("paths", []), *filter(None, [given.pop("dataset_dir", None)])]
    if len(paths) == 1 and "dataset_name" in given:
        paths.insert(0, given["dataset_name"])
    if len(paths) != 2:
        raise UsageError("Give a source and an output folder: torchslim dataset SRC DST.")

    from torchslim.data.builder.building import build_dataset

    counts = build_dataset(*paths, **given)
    names = dict.fromkeys(name for split in counts.values() for name in split)
    rows = [[name, *(split[name] for split in counts.values())] for name in names]
    show_table(["class", *counts], [*rows, ["total", *(s.total() for s in counts.values())]])
    show(f"\nWrote {paths[1]}")
