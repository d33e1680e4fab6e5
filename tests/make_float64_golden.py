"""Writes golden/float64.json.gz: tf_slim's training-mode logits in float64.

TensorFlow's float32 training loss for these nets is 9e-6 to 5e-4 from its own float64 loss.
"""

import gzip
import json
from pathlib import Path

import reference
from goldens import golden, golden_arrays, uniform

NETS = [
    "inception_v3",
    "inception_v4",
    *(f"resnet_v{v}_{n}" for v in (1, 2) for n in (101, 152, 200)),
]

if __name__ == "__main__":
    results = {}
    for name in NETS:
        images = uniform("input", golden(name)["train"]["input_shape"]).astype(float)
        options = {"dropout_keep_prob": 1.0} if "inception" in name else {}
        with reference.session() as session:
            logits, maps = reference.slim_net(
                name, reference.tf.constant(images), 7, True, **options
            )
            reference.initialise(session, golden_arrays(name))
            outputs = session.run([logits, *([maps["AuxLogits"]] if "AuxLogits" in maps else [])])
        results[name] = [output.squeeze().tolist() for output in outputs]
    target = Path(__file__).parent / "golden/float64.json.gz"
    target.write_bytes(gzip.compress(json.dumps(results).encode(), mtime=0))
