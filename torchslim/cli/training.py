"""Fine-tune a checkpoint, or train from scratch. Also installed as torchslim-train."""

import argparse
from collections.abc import Sequence

from torchslim.cli.flags import Flags
from torchslim.cli.printing import show
from torchslim.errors import UsageError
from torchslim.io.files import local_path
from torchslim.io.locate import run_steps
from torchslim.settings.train import TrainSettings


def run(argv: Sequence[str]) -> None:
    flags = Flags("train --ckpt CHECKPOINT --data PATH [flags]", __doc__, argv)
    flags.add_settings(TrainSettings)
    flags.accept_slims_cluster_flags()
    flags.add_flag(flags, "quantize_delay", int, argparse.SUPPRESS)
    given = flags.parse()
    if given.pop("quantize_delay", -1) >= 0:
        raise UsageError(
            "Quantisation-aware training is not supported. Leave out --quantize_delay."
        )
    settings = TrainSettings.from_keywords(**given)

    from torchslim.train.fit import fit
    from torchslim.train.trial import run_trial

    resumes = settings.train_dir and run_steps(local_path(settings.train_dir))
    trained = fit(**given) if settings.data or resumes else run_trial(**given)
    show(f"Checkpoint: {trained.checkpoint}")
    if trained.scores:
        show(f"Score: {trained.scores}")
    if trained.best_checkpoint not in (None, trained.checkpoint):
        show(f"Best: {trained.best_checkpoint}")
