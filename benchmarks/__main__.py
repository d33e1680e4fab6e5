"""Runs torchslim beside its peers, in turn, and prints each ratio with its spread."""

import argparse
import os
import tempfile
from pathlib import Path

from benchmarks import commands, inputs, nets
from benchmarks.commands import command
from benchmarks.race import race

HUB = "hf:timm/inception_resnet_v2.tf_in1k"
CPU_PARTS = "inference", "step", "input", "convert", "fine-tune", "index", "cache"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="class folders of JPEGs, such as flower_photos")
    parser.add_argument(
        "--parts", nargs="+", choices=[*CPU_PARTS, "bf16", "gpu", "gpu-compiled"], default=CPU_PARTS
    )
    parser.add_argument("--nets", nargs="+", choices=list(nets.SIZES), default=list(nets.SIZES))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCHSLIM_CACHE"] = f"{folder}/cache"
        suite = Suite(arguments.photos, Path(folder), arguments.nets, arguments.rounds)
        print("| Work | torchslim, per second | Peers, per second | Ratio |", flush=True)
        for part in arguments.parts:
            getattr(suite, part.replace("-", "_"))()


class Suite:
    def __init__(self, photos: Path, folder: Path, names: list[str], rounds: int) -> None:
        from torchslim.data import build_dataset

        self.photos, self.folder, self.names, self.rounds = photos, folder, names, rounds
        self.records = folder / photos.name
        self.counts = build_dataset(photos, self.records, validation_fraction=0.22)["train"]

    def inference(self) -> None:
        for net in self.names:
            for batch in 16, 1:
                peers = {
                    "timm": (nets.timm_inference, net, batch),
                    "TensorFlow": (nets.tensorflow, net, batch, False),
                }
                ours = {"": (nets.our_inference, net, batch)}
                race(f"Inference, {net}, batch {batch}", ours, peers, self.rounds)

    def step(self) -> None:
        for net in self.names:
            peers = {
                "timm": (nets.timm_step, net, 16),
                "TensorFlow": (nets.tensorflow, net, 16, True),
            }
            race(f"Training step, {net}", {"": (nets.our_step, net, 16)}, peers, self.rounds)

    def bf16(self) -> None:
        for net in self.names:
            ours, peers = (
                {"": (nets.our_step, net, 16, "bf16")},
                {"timm": (nets.timm_step, net, 16, True)},
            )
            race(f"Training step in bf16, {net}", ours, peers, self.rounds)

    def input(self) -> None:
        for size, records, count in (
            ("", self.records, 80),
            (", large photos", self._enlarged(), 20),
        ):
            for kind, training in ("Training", True), ("Evaluation", False):
                ours = {"": (inputs.ours, records, training, count)}
                if training:
                    ours[", later epochs"] = (*ours[""], True)
                peers = {"tf.data": (inputs.tf_data, records, training, count)}
                race(f"{kind} batches{size}", ours, peers, self.rounds)

    def _enlarged(self) -> Path:
        from PIL import Image

        from torchslim.data import build_dataset

        for path in sorted(self.photos.glob("*/*.jpg"))[::7]:
            target = self.folder / "large" / path.parent.name / path.name
            target.parent.mkdir(parents=True, exist_ok=True)
            Image.open(path).convert("RGB").resize((1600, 1200)).save(target, quality=90)
        build_dataset(self.folder / "large", self.folder / "large-records", validation_fraction=0)
        return self.folder / "large-records"

    def convert(self) -> None:
        source = self.folder / "inception_resnet_v2.ckpt"
        commands.write_v1(HUB, source)
        ours = command, "torchslim", 1, "converters/ckpt2pt.py", source, "{out}/a.pt"
        peer = (
            command,
            "TensorFlow",
            1,
            "-m",
            "benchmarks.commands",
            "convert",
            source,
            "{out}/a.pt",
        )
        race("ckpt2pt.py", {"": ours}, {"TensorFlow": peer}, self.rounds)

    def fine_tune(self) -> None:
        """Five epochs. The weights are random: Google's Inception v3 is not on the Hub."""
        import torchslim

        source = torchslim.save(torchslim.create_model("inception_v3"), self.folder / "v3.ckpt")
        steps, heads = 5 * self.counts.total() // 32, "InceptionV3/Logits,InceptionV3/AuxLogits"
        flags = ["-m", "torchslim", "train", f"--ckpt={source}", f"--data={self.records}"]
        flags += [f"--checkpoint_exclude_scopes={heads}", f"--trainable_scopes={heads}"]
        flags += ["--train_dir={out}", f"--max_number_of_steps={steps}", "--eval_every_n_steps=0"]
        ours = {
            "": (command, "torchslim", steps * 32, *flags),
            ", --nocache_features": (
                command,
                "torchslim",
                steps * 32,
                *flags,
                "--nocache_features",
            ),
        }
        slim = (
            "-m",
            "benchmarks.commands",
            "fine-tune",
            source,
            self.records,
            steps,
            len(self.counts),
            "{out}",
        )
        peers = {"slim": (command, "slim", steps * 32, *slim)}
        race("Fine-tuning the heads", ours, peers, rounds=1, warm_ups=0)

    def index(self) -> None:
        from benchmarks import studies

        studies.index_at_scale(self.folder)

    def cache(self) -> None:
        from benchmarks import studies

        studies.cache_accuracy(HUB, [self.records, studies.write_digits(self.folder)], self.folder)

    def gpu(self) -> None:
        from benchmarks import gpu

        for net in self.names:
            for batch in (32, 256) if net == "inception_v3" else (32,):
                ours = {"": (gpu.ours, net, self.records, batch)}
                peers = {"timm": (gpu.timm, net, self.photos, batch, False)}
                race(f"GPU training, {net}, batch {batch}", ours, peers, self.rounds)
        ours = {"": (gpu.our_evaluation, "inception_v3", self.records)}
        peers = {"timm": (gpu.timm_evaluation, "inception_v3", self.photos)}
        race("GPU evaluation, inception_v3", ours, peers, self.rounds)

    def gpu_compiled(self) -> None:
        from benchmarks import gpu

        ours = {"": (gpu.ours, "inception_v3", self.records, 32)}
        peers = {"compiled timm": (gpu.timm, "inception_v3", self.photos, 32, True)}
        race("GPU training, inception_v3, batch 32", ours, peers, self.rounds)


if __name__ == "__main__":
    main()
