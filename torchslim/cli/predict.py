"""Print the top classes of image files."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchslim.cli.flags import Flags
from torchslim.cli.printing import show, show_json
from torchslim.errors import UsageError
from torchslim.options import Options, option
from torchslim.train.settings import ModelSettings


@dataclass(frozen=True, kw_only=True)
class _Predicting(Options):
    """Predicting"""

    labels: str | None = option(None, "a labels.txt (default: the checkpoint's, or ImageNet's)")
    top_k: int = option(5, "classes an image", at_least=1)
    batch_size: int = option(16, "images at a time", at_least=1)
    clone_on_cpu: bool = option(False, "use the CPU even if there is a GPU")
    json: bool = option(False, "print one JSON object a line")


@dataclass(frozen=True, kw_only=True)
class _Settings(_Predicting, ModelSettings):
    pass


def run(argv: Sequence[str]) -> None:
    flags = Flags("predict --ckpt CHECKPOINT FILE... [flags]", __doc__, argv)
    flags.add_argument("files", nargs="+", metavar="FILE", help="images")
    flags.add_settings(_Settings)
    given = flags.parse()
    files, s = given.pop("files"), _Settings.from_keywords(**given)
    if not s.ckpt:
        raise UsageError("Give the model with --ckpt.")

    from torchslim.train.evaluation import load_model
    from torchslim.train.prediction import class_names, predict

    model = load_model(s)
    names = class_names(model, s.labels)
    for result in predict(model, files, names, s.top_k, s.batch_size, s.clone_on_cpu):
        if s.json:
            show_json(result)
            continue
        show(result["file"])
        for number, label, share in zip(
            *(result[key] for key in ("ids", "labels", "probabilities")), strict=True
        ):
            show(f"  {share:7.2%}  {number:>4}  {label}")
