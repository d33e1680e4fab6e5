"""The commands that write files, each with an old and a new input, and a way to tell which the
output is from. The tests stop them at every rename; `kills.py` kills them at random moments."""

from pathlib import Path

import numpy as np
from goldens import fill_synthetic
from helpers import write_class_folders

import torchslim
from torchslim.data import list_splits, open_dataset

JOBS = {
    "convert to .ckpt": ["convert", "{}.ckpt", "out/model.ckpt"],
    "convert to .pt": ["convert", "{}.ckpt", "out/model.pt"],
    "dataset": ["dataset", "{}", "out", "--dataset_name=set"],
    "export frozen": ["export", "--ckpt={}.ckpt", "--output=out/model.pb"],
    "export saved_model": ["export", "--ckpt={}.ckpt", "--output=out/saved_model.pb"],
}


def write_inputs():
    for seed, name in enumerate(["old", "new"]):
        model = fill_synthetic(torchslim.create_model("cifarnet", num_classes=2 + seed), seed)
        model.labels = [f"{name} {n}" for n in range(2 + seed)]
        torchslim.save(model, f"{name}.ckpt")
        write_class_folders(Path(name), seed=seed)
    Path("new/red").rename("new/amber")


def arguments(job, version):
    shards = [f"--num_shards={ {'old': 7, 'new': 5}[version] }"] * (job == "dataset")
    return [*(word.format(version) for word in JOBS[job]), *shards, "--overwrite"]


def content(job, folder):
    """What a user would get from the output, then its labels file if that is a separate thing."""
    path = Path(folder, Path(JOBS[job][2]).name)
    if job == "dataset":
        splits = [open_dataset(folder, split) for split in list_splits(folder)]
        return [[(s.class_names, [(x.tobytes(), y) for x, y in s]) for s in splits], None]
    if job.startswith("convert"):
        model = torchslim.load(path)
        return [(model.labels, [p.detach().numpy().tobytes() for p in model.parameters()]), None]
    # Protobuf writes maps in any order, so the bytes are counted and not compared.
    labels = path.with_name("labels.txt")
    if job.endswith("saved_model") and not path.exists():  # While its variables are replaced.
        return None
    counts = np.bincount(np.fromfile(path, np.uint8)).tolist()
    if job.endswith("saved_model"):  # With those of the checkpoint's values that its graph names.
        stored, graph = torchslim.io.read_checkpoint(folder), path.read_bytes()
        counts += [stored[name].tobytes() for name in stored if name.encode() in graph]
    return [counts, labels.read_text() if labels.exists() else None]


def which(found, versions):
    """An export may lack its labels for an instant, but never has another's.

    A SavedModel may be absent for an instant, but is never a mixture.
    """
    if found is None:
        return "none"
    (name,) = (
        n for n, (main, labels) in versions.items() if found in ([main, labels], [main, None])
    )
    return name
