"""Score a checkpoint on a dataset."""

import argparse
import logging
import os
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torchslim.cli.flags import Flags
from torchslim.cli.printing import show, show_json, show_table
from torchslim.errors import CheckpointError, UsageError
from torchslim.io.files import local_path
from torchslim.settings.eval import EvalSettings

if TYPE_CHECKING:
    from torchslim.eval.scores import Scores

log = logging.getLogger(__name__)

_MOST_ROWS, _MOST_COLUMNS = 40, 20


def run(argv: Sequence[str]) -> None:
    flags = Flags("eval --ckpt CHECKPOINT --data PATH [flags]", __doc__, argv)
    flags.add_settings(EvalSettings)
    flags.accept_slims_cluster_flags()
    flags.add_flag(flags, "quantize", bool, argparse.SUPPRESS)
    output = flags.add_argument_group("Output")
    flags.add_flag(output, "json", bool, "print one JSON object")
    flags.add_flag(output, "watch", bool, "score each new checkpoint in the folder --ckpt")
    flags.add_flag(output, "timeout", float, "end --watch after this many seconds without one")
    given = flags.parse()
    if given.pop("quantize", False):
        raise UsageError("Quantised graphs are not supported. Leave out --quantize.")
    as_json, watch, timeout = (given.pop(name, None) for name in ("json", "watch", "timeout"))
    settings = EvalSettings.from_keywords(**given)
    if not (settings.ckpt and settings.data):
        raise UsageError("Give both --ckpt and --data.")

    if watch and "WORLD_SIZE" in os.environ:
        raise UsageError("--watch does not run under torchrun. Use --num_clones.")

    from torchslim.eval.evaluation import evaluate
    from torchslim.eval.watching import new_checkpoints

    if not watch:
        (_show_json if as_json else _show_report)(evaluate(**given))
        return
    for prefix in new_checkpoints(local_path(settings.ckpt), timeout):
        try:
            scores = evaluate(**{**given, "ckpt": prefix})
        except CheckpointError as error:  # The trainer may have pruned it meanwhile.
            log.warning("%s", error)
            continue
        if as_json:
            _show_json(scores, checkpoint=str(prefix))
        else:
            show(f"{prefix.name}: {scores}")


def _show_json(scores: "Scores", **more: Any) -> None:
    totals = {"accuracy": scores.accuracy, "recall_5": scores.recall_5, "count": scores.count}
    show_json({**more, **totals, "split": scores.split, "classes": scores.per_class()})


def _show_report(scores: "Scores") -> None:
    show(f"{str(scores).capitalize()}\n")
    classes = [row for row in scores.per_class() if row["count"]]
    if len(classes) > _MOST_ROWS:
        show(f"The {_MOST_ROWS} classes with the lowest recall (--json lists all):")
        classes = sorted(classes, key=lambda row: row["recall"])[:_MOST_ROWS]
    show_table(list(classes[0]), (list(row.values()) for row in classes))
    show()
    names = scores.class_names
    if len(names) <= _MOST_COLUMNS:
        rows = ([name, *row] for name, row in zip(names, scores.confusion().tolist(), strict=True))
        show_table(["true \\ predicted", *(name[:10] for name in names)], rows)
        return
    pairs = zip(scores.labels.tolist(), scores.predictions.tolist(), strict=True)
    mistakes = Counter(pair for pair in pairs if pair[0] != pair[1]).most_common(10)
    show_table(["true", "taken for", "count"], ([names[a], names[b], n] for (a, b), n in mistakes))
