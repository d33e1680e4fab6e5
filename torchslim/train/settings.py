"""The settings of training and evaluation. Each class is one group of flags in the help."""

import os
from dataclasses import dataclass
from typing import Any

from torchslim.errors import UsageError
from torchslim.options import DataOptions, Options, option

OPTIMIZERS = "rmsprop", "adadelta", "adagrad", "adam", "ftrl", "momentum", "sgd"


def _rare(default: Any, help: str, **about: Any) -> Any:
    return option(default, help, rare=True, **about)


def _share(default: float | None, help: str) -> Any:
    return _rare(default, help, at_least=0, at_most=1)


def paths_as_settings(settings: dict[str, Any], **arguments: Any) -> list[Any]:
    """Moves each argument that is a path into the setting of its name, and returns the others."""
    paths = {name: v for name, v in arguments.items() if isinstance(v, str | os.PathLike)}
    settings.update(paths)
    return [None if name in paths else value for name, value in arguments.items()]


@dataclass(frozen=True, kw_only=True)
class ModelSettings(Options):
    """Model"""

    ckpt: str | None = option(
        None,
        "a checkpoint, its folder, a .pt or .pb, a net's name, or hf:OWNER/NAME",
        aliases=["checkpoint_path"],
    )
    model_name: str | None = option(None, "the net (default: the checkpoint's)")
    weights: str = option(
        "auto", "auto takes moving averages if there are any", choices=("auto", "raw", "ema")
    )
    scope: str | None = _rare(None, "which net, if the checkpoint holds several")
    preprocessing_name: str | None = _rare(None, "inception, vgg, cifarnet, lenet or a net's name")
    image_size: int | None = option(
        None,
        "in pixels (default: the checkpoint's or the net's)",
        aliases=["train_image_size", "eval_image_size"],
        at_least=1,
    )
    use_grayscale: bool = _rare(False, "feed the net one grey channel")


@dataclass(frozen=True, kw_only=True)
class InputSettings(Options):
    """Data"""

    data: str | None = option(
        None, "TFRecords, class folders or a list file", aliases=["dataset_dir"]
    )
    dataset_split_name: str | None = option(None, "(default: train; in eval, the held-out split)")
    labels_offset: int | None = _rare(None, "subtracted from each label (default: worked out)")
    num_workers: int | None = _rare(
        None, "loader processes per clone", aliases=["num_preprocessing_threads"], at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(Options):
    """Devices"""

    num_clones: int = option(1, "processes on this machine, one per GPU", at_least=1)
    clone_on_cpu: bool = option(False, "use the CPU even if there is a GPU")


@dataclass(frozen=True, kw_only=True)
class RunSettings(Options):
    """The run"""

    train_dir: str | None = option(None, "written and resumed (default: runs/NET-DATASET)")
    max_number_of_steps: int | None = option(
        None, "the step to stop at (default: 5 epochs; 50 from scratch; at least 100)", at_least=1
    )
    batch_size: int = option(32, "per clone", at_least=1)
    accumulate_steps: int = _rare(1, "batches whose gradients make one step", at_least=1)
    precision: str = option(
        "auto", "auto is bf16 on GPUs that have it", choices=("auto", "float32", "bf16", "fp16")
    )
    seed: int = option(0, "for initial values, order, augmentation and dropout", at_least=0)
    strict_slim: bool = option(False, "slim's arithmetic, with its pitfalls, to replicate a run")
    compile: bool = _rare(False, "use torch.compile, and on a GPU CUDA graphs")
    sync_replicas: bool = _rare(False, "make each step of replicas_to_aggregate workers' batches")
    replicas_to_aggregate: int = _rare(1, "see sync_replicas", at_least=1)


@dataclass(frozen=True, kw_only=True)
class FineTuneSettings(Options):
    """Fine-tuning"""

    trainable_scopes: str | None = option(
        None, "scopes to train, or `all` (default: the heads if they had to be replaced, else all)"
    )
    checkpoint_exclude_scopes: str | None = option(None, "scopes to start from initial values")
    cache_features: bool | None = _rare(
        None, "keep frozen layers' outputs between epochs (default: for heads, on a CPU)"
    )
    cache_gb: float = _rare(4.0, "the most memory for those", at_least=0)
    ignore_missing_vars: bool = _rare(False, "start variables that the file lacks from scratch")
    num_classes: int | None = _rare(None, "(default: counted in the data)", at_least=1)
    validation_data: str | None = _rare(None, "(default: the held-out split of --data)")
    fast_mode: bool = _rare(True, "--nofast_mode adds inception's full colour distortion")
    use_boxes: bool = _rare(False, "inception's crops keep part of one of the record's boxes")


@dataclass(frozen=True, kw_only=True)
class LossSettings(Options):
    """Loss"""

    weight_decay: float = _rare(0.00004, "on slim's set of variables", at_least=0)
    label_smoothing: float = _share(0.0, "spread over all classes")
    class_weights: str | None = _rare(None, "`balanced`, or one number per class")
    moving_average_decay: float | None = _share(None, "keep moving averages of the variables")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Options):
    """Optimizer"""

    optimizer: str = option("rmsprop", "with TensorFlow's update rules", choices=OPTIMIZERS)
    learning_rate: float | None = option(None, "(default: 0.01; lower for VGG)", at_least=0)
    learning_rate_decay_type: str = _rare(
        "exponential", "the schedule", choices=("exponential", "fixed", "polynomial")
    )
    learning_rate_decay_factor: float = _rare(0.94, "of the exponential schedule", at_least=0)
    num_epochs_per_decay: float = _rare(2.0, "per stair, or of the whole polynomial", at_least=0)
    end_learning_rate: float = _rare(0.0001, "of the polynomial schedule", at_least=0)
    warmup_epochs: float = _rare(0.0, "of a linear rise from zero", at_least=0)
    opt_epsilon: float = _rare(1.0, "of rmsprop, adam and adadelta", at_least=0)
    momentum: float = _share(0.9, "of the momentum optimizer")
    rmsprop_momentum: float = _share(0.9, "RMSProp's momentum")
    rmsprop_decay: float = _share(0.9, "RMSProp's decay")
    adam_beta1: float = _share(0.9, "Adam's first-moment decay")
    adam_beta2: float = _share(0.999, "Adam's second-moment decay")
    adadelta_rho: float = _share(0.95, "Adadelta's decay")
    adagrad_initial_accumulator_value: float = _rare(0.1, "Adagrad's start", at_least=0)
    ftrl_learning_rate_power: float = _rare(-0.5, "FTRL's power", at_most=0)
    ftrl_initial_accumulator_value: float = _rare(0.1, "FTRL's start", at_least=0)
    ftrl_l1: float = _rare(0.0, "FTRL's L1 strength", at_least=0)
    ftrl_l2: float = _rare(0.0, "FTRL's L2 strength", at_least=0)


@dataclass(frozen=True, kw_only=True)
class SavingSettings(Options):
    """Saving and logging"""

    save_interval_secs: float = _rare(600, "between saves; 0 for none by time", at_least=0)
    save_every_n_steps: int | None = _rare(None, "also save by step count", at_least=1)
    max_to_keep: int = _rare(5, "newest checkpoints kept beside the best; 0 for all", at_least=0)
    eval_every_n_steps: int | None = _rare(
        None, "validate and save (default: with each save by time); 0 for never", at_least=0
    )
    log_every_n_steps: int = _rare(10, "between reports of the loss", at_least=1)
    save_summaries_secs: float = _rare(600, "between TensorBoard's sample images", at_least=0)
    histograms: bool = _rare(False, "add variables and activations to those summaries")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(
    DataOptions,
    SavingSettings,
    OptimizerSettings,
    LossSettings,
    DeviceSettings,
    FineTuneSettings,
    RunSettings,
    InputSettings,
    ModelSettings,
):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.strict_slim and self.precision not in ("auto", "float32"):
            raise UsageError("--strict_slim runs in float32. Leave out --precision.")
        if self.strict_slim and self.cache_features:
            raise UsageError("--strict_slim takes no shortcut. Leave out --cache_features.")


@dataclass(frozen=True, kw_only=True)
class ScoringSettings(Options):
    """Scoring"""

    batch_size: int = option(32, "per clone", at_least=1)
    max_num_batches: int | None = _rare(None, "score only the first batches", at_least=1)
    moving_average_decay: float | None = _share(None, "any value above 0 means --weights=ema")
    eval_dir: str | None = option(None, "write TensorBoard events and both reports here")
    predictions: str | None = option(None, "write each image's prediction to this CSV file")
    confusion_matrix: str | None = option(None, "write it to this .png or .csv file")


@dataclass(frozen=True, kw_only=True)
class EvalSettings(DataOptions, DeviceSettings, ScoringSettings, InputSettings, ModelSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class PredictingSettings(Options):
    """Predicting"""

    output: str | None = option(None, "a .csv, .json or .jsonl; for features, .npy or .safetensors")
    overwrite: bool = option(False, "replace the output if it exists")
    json: bool = option(False, "print one JSON object a line")
    csv: bool = option(False, "print CSV")
    end_point: str | None = option(None, "save the features there, such as PreLogits")
    top_k: int = option(5, "classes an image", at_least=1)
    labels: str | None = option(None, "a labels.txt (default: the checkpoint's, or ImageNet's)")
    dataset_split_name: str | None = option(None, "only this split of a dataset")
    batch_size: int = option(32, "images at a time", at_least=1)
    num_workers: int | None = _rare(None, "loader processes", at_least=0)
    clone_on_cpu: bool = option(False, "use the CPU even if there is a GPU")


@dataclass(frozen=True, kw_only=True)
class PredictSettings(DataOptions, PredictingSettings, ModelSettings):
    pass
