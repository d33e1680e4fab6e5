"""Whole commands, from the start of the process to its end."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.race import Work

# A process inherits its parent's peak memory, so a small one stands between.
_MEASURING = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def run(*arguments: object) -> tuple[str, float]:
    """The last line that a Python command printed, and its peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, *(str(each).replace("{out}", folder) for each in arguments)]
        streams: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run([sys.executable, "-c", _MEASURING, *words], **streams)
    if done.returncode:
        raise RuntimeError(done.stdout)
    *_, last_line, peak = ["", *done.stdout.splitlines()]
    return last_line, int(peak) / 1024


def command(title: str, count: int, *arguments: object) -> Work:
    def work() -> int:
        last_line, peak = run(*arguments)
        print(f"  {title}: peak {peak:.0f} MB; {last_line[-90:]}", file=sys.stderr)
        return count

    return work


def write_v1(source: str, target: Path) -> None:
    """As TensorFlow writes it, with the auxiliary head that slim's releases have."""
    import torchslim
    from tests import reference

    saved = torchslim.convert(source, target.with_suffix(".v2"))
    reference.write_v1(target, dict(torchslim.io.read_checkpoint(saved)))


def convert_with_tensorflow(source: str, target: str) -> None:
    import tensorflow as tf
    import torch

    reader, state = tf.train.load_checkpoint(source), {}
    for name in reader.get_variable_to_shape_map():
        tensor = torch.as_tensor(reader.get_tensor(name))
        order = {4: (3, 2, 0, 1), 2: (1, 0)}.get(tensor.ndim)
        state[name] = tensor.permute(order).contiguous() if order else tensor
    torch.save(state, target)


def fine_tune_with_slim(
    checkpoint: str, records: str, steps: str, classes: str, folder: str
) -> None:
    """slim's documented recipe on tf_slim's Inception v3: only the heads train."""
    from benchmarks.inputs import slim_batches
    from tests import reference

    tf1 = reference.tf1
    with reference.session() as session:
        batches = slim_batches(f"{records}/*train*.tfrecord", training=True)
        images, labels = tf1.data.make_one_shot_iterator(batches).get_next()
        logits, maps = reference.slim_net("inception_v3", images, int(classes), training=True)
        trunk = [variable for variable in tf1.global_variables() if "Logits" not in variable.name]
        trainable = tf1.get_collection_ref("trainable_variables")
        trainable[:] = [variable for variable in trainable if "Logits" in variable.name]
        optimizer = tf1.train.RMSPropOptimizer(0.01, 0.9, 0.9, 1.0)
        _, update = reference.slim_training(logits, maps, labels, optimizer, smoothing=0)
        session.run(tf1.global_variables_initializer())
        tf1.train.Saver(trunk).restore(session, checkpoint)
        for _ in range(int(steps)):
            session.run(update)
        print(tf1.train.Saver().save(session, f"{folder}/model.ckpt"))


if __name__ == "__main__":
    {"convert": convert_with_tensorflow, "fine-tune": fine_tune_with_slim}[sys.argv[1]](
        *sys.argv[2:]
    )  # type: ignore[operator]
