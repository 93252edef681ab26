"""The typed recipe. Each field's docstring is its line of help."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    field_serializer,
    field_validator,
    model_validator,
)

from tooltune.trl_keys import HARMLESS

T = TypeVar("T")


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


def _lowered(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _one_visible_line(prefix: str) -> str:
    if not prefix[:1].strip() or not prefix.isprintable():
        raise ValueError("must be one line of printable characters that does not start with a space")
    return prefix


CommaList = Annotated[list[T], BeforeValidator(_split_commas)]
AnyCase = Annotated[T, BeforeValidator(_lowered)]
Text = Annotated[str, Field(min_length=1)]
Prefix = Annotated[str, AfterValidator(_one_visible_line)]
Share = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Scalar = str | bool | int | float | None
Column = Literal[
    "messages",
    "conversation",
    "conversations",
    "tools",
    "functions",
    "system",
    "chat",
    "query",
    "answers",
    "response",
    "function_description",
    "is_function_call",
    "is_function_response",
]
Interval = Literal["no", "steps", "epoch"]
GgufType = Literal["F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q4_K_M"]
Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "cosine_with_min_lr",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "warmup_stable_decay",
]
Optimizer = Literal[
    "adamw_torch_fused", "adamw_torch", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "adafactor", "sgd"
]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )


class ModelSettings(Section):
    name: Text
    """Hub id or folder of the base model."""
    revision: str | None = None
    """Branch, tag or commit on the hub. A run keeps the commit it started with."""
    quantization: AnyCase[Literal["none", "nf4"]] = "none"
    """How the frozen base is stored while training. `nf4` is QLoRA."""


class FormatSettings(Section):
    style: AnyCase[Literal["auto", "dity"]] = "auto"
    """`auto` takes the DiTy layout for a model whose own template has no tools; `dity` takes it always."""
    system: str = "You are a helpful assistant with access to the following functions. Use them if required - "
    """Text before the tool listing, for conversations that have tools and no system message."""
    call_prefix: Prefix = "Function call: "
    """Starts each call that the model makes."""
    response_prefix: Prefix = "Function response: "
    """Starts each result that the model is given."""


class SourceOptions(Section):
    config: str | None = None
    """Configuration of a dataset that has several, such as `ru`."""
    split: str | None = None
    """Split of a dataset to read. If null, `train`; for a validation source, its validation split."""
    revision: str | None = None
    """Branch, tag or commit of a hub dataset."""
    tools: str | None = None
    """JSON file of tool schemas or Python file of functions, for rows that carry none."""
    columns: dict[Column, str] = {}
    """Other column names, as `{messages: traj}`: the standard name, then yours."""
    where: dict[str, Scalar | list[Scalar]] = {}
    """Keep only the rows with these column values, as `{reward: 1}`. A list allows any of its values."""
    group_by: str | None = None
    """Column whose rows stay on one side of the split when they share a value."""


class Source(SourceOptions):
    name: Text
    """A file, a folder, a hub dataset or `bundled:quickstart`."""


class DataSettings(SourceOptions):
    train: Annotated[list[Source], Field(min_length=1)]
    """A file, a folder, a hub dataset or `bundled:quickstart`; or a list of them."""
    validation: list[Source] | None = None
    """Validation source. If null, the training source's own validation split, else a seeded one."""
    validation_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """Share of the rows that a seeded split holds out, up to 1,000 rows."""
    seed: Seed = 0
    """Seed of that split and of augmentation."""
    max_rejected_fraction: Fraction = 0.1
    """The run stops if a larger share of the rows is rejected."""

    @field_validator("train", "validation", mode="before")
    @classmethod
    def _list_of_sources(cls, value: Any) -> Any:
        entries = value if isinstance(value, list) else [value]
        return value and [{"name": entry} if isinstance(entry, str) else entry for entry in entries]

    @field_serializer("train", "validation")
    def _as_given(self, sources: list[Source] | None) -> Any:
        entries = [
            s.name if s.model_fields_set == {"name"} else s.model_dump(exclude_unset=True) for s in sources or []
        ]
        return entries[0] if len(entries) == 1 else entries or None

    def sources(self, side: Literal["train", "validation"]) -> list[Source]:
        """That side's sources, with this section's options where they set none. `split` is the training side's."""
        shared = self.model_dump(include=set(SourceOptions.model_fields) - (set() if side == "train" else {"split"}))
        return [Source(**shared | source.model_dump(exclude_unset=True)) for source in getattr(self, side) or []]


class AugmentSettings(Section):
    """Changes to the training rows; docs/augmentation.md explains each."""

    mode: AnyCase[Literal["auto", "all", "none"]] = "auto"
    """Which rows with tools are augmented: `all`, `none`, or with `auto` all but those of a fixed catalogue."""
    distractors: Fraction = 0.5
    """Share of those rows that also list tools which cannot answer them."""
    max_distractors: Annotated[int, Field(ge=1, le=100)] = 2
    """Most such tools in a row."""
    refusals: Fraction = 0.5
    """Share that get a second row, in which a request's right tool is withheld and the model declines."""
    refusal: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    """What the model says then. If null, a built-in sentence in the language of the request."""
    repeats: Fraction = 0.5
    """Share of single-turn rows that ask for a call again with other values, where the data has parallel calls."""
    reorder: Fraction = 1.0
    """Share whose tools are shuffled."""
    mask_names: Fraction = 0.0
    """Share whose tool and parameter names are replaced by random ones."""


class LoraSettings(Section):
    """Keys of PEFT's `LoraConfig`."""

    r: PositiveInt = 16
    """Rank of the update."""
    lora_alpha: PositiveInt = 32
    """The update is scaled by `lora_alpha / r`."""
    lora_dropout: Share = 0.0
    """Dropout on the adapter's input."""
    use_rslora: bool = False
    """Scale by `lora_alpha / sqrt(r)` instead."""
    target_modules: Annotated[CommaList[Projection], Field(min_length=1)] = list(get_args(Projection))
    """`all-linear`, or a list of projections."""

    @field_validator("target_modules", mode="before")
    @classmethod
    def _expand_all_linear(cls, value: Any) -> Any:
        return list(get_args(Projection)) if value == "all-linear" else value

    @property
    def is_all_linear(self) -> bool:
        return set(self.target_modules) == set(get_args(Projection))


class TrainingSettings(Section):
    """Keys of TRL's `SFTConfig`, and those in `OWN_KEYS`."""

    learning_rate: PositiveFloat = 2e-4
    """Peak learning rate."""
    num_train_epochs: PositiveFloat = 1
    """Passes over the training rows."""
    max_steps: int = -1
    """If positive, the number of steps, in place of the epochs."""
    per_device_train_batch_size: PositiveInt = 16
    """Rows per device and step. Memory follows `max_tokens_per_pass`, not this."""
    gradient_accumulation_steps: PositiveInt = 1
    """Batches per step. One larger batch is faster, as only rows of a batch share prefixes."""
    lr_scheduler_type: AnyCase[Schedule] = "linear"
    """Shape of the learning rate over the run."""
    lr_scheduler_kwargs: dict[str, Any] | None = None
    """Arguments of that schedule."""
    warmup_steps: NonNegativeFloat = 0.05
    """Warm-up in steps or, below 1, as a share of the run."""
    optim: AnyCase[Optimizer] = "adamw_torch_fused"
    """The optimizer. The 8-bit and paged ones need bitsandbytes."""
    optim_args: str | None = None
    """Its arguments, as `key=value,key=value`."""
    weight_decay: NonNegativeFloat = 0.0
    """Weight decay."""
    adam_beta1: Share = 0.9
    """Adam's decay of the mean."""
    adam_beta2: Share = 0.999
    """Adam's decay of the variance."""
    adam_epsilon: PositiveFloat = 1e-8
    """Adam's epsilon."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    seed: Seed = 42
    """Seed of the adapter's initial weights and of the row order."""
    data_seed: Seed | None = None
    """Seed of the row order alone."""
    dataloader_drop_last: bool = False
    """Skip each epoch's last batch if it is short."""
    max_length: PositiveInt | None = None
    """Most tokens in a row; a longer one keeps the whole turns that fit. If null, the model's context."""
    bf16: bool | None = None
    """Compute in bfloat16, else in float32. If null, bfloat16 where the device has it."""
    tf32: bool | None = None
    """Allow TF32 in float32 matrix products on a GPU."""
    full_determinism: bool = False
    """Use only deterministic kernels."""
    prefix_tree: bool = True
    """Compute each shared prefix once. If false, TRL's own padded batches."""
    max_tokens_per_pass: PositiveInt = 4096
    """Most tokens in a forward pass beyond the prefix that its rows share; a batch with more takes several."""
    activation_checkpointing: bool | None = None
    """Recompute activations to save memory. If null, as few layers as fit. Also read as `gradient_checkpointing`."""
    max_memory_gb: PositiveFloat | None = None
    """Memory of each device to plan for. If null, what is free."""
    torch_compile: bool | None = None
    """Compile the layers and, on a GPU, attention. If null, on a GPU only."""
    use_cpu: bool = False
    """Stay on the CPU even if there is a GPU."""
    torch_empty_cache_steps: PositiveInt | None = None
    """Steps between releases of cached GPU memory."""
    logging_steps: PositiveFloat = 1
    """Steps between lines of `log.jsonl`."""
    logging_first_step: bool = False
    """Log the first step as well."""
    disable_tqdm: bool = False
    """Hide the progress bar."""
    report_to: CommaList[str] = []
    """Trackers to send the log to, such as `tensorboard`."""
    run_name: str | None = None
    """Name of the run in those trackers."""
    project: str = "tooltune"
    """Project of the run in Trackio."""
    eval_strategy: AnyCase[Interval] = "epoch"
    """When to validate during training. Setting `eval_steps` makes it `steps`."""
    eval_steps: PositiveFloat = 0.2
    """Steps between validations or, below 1, a share of the run."""
    load_best_model_at_end: bool = False
    """Keep the adapter that validated best, not the last."""
    metric_for_best_model: AnyCase[Literal["loss", "call_accuracy"]] = "loss"
    """What makes a validation the best."""
    early_stopping_patience: PositiveInt | None = None
    """Stop after this many validations in a row without improvement, and keep the best adapter."""
    early_stopping_threshold: NonNegativeFloat = 0.0
    """Least change that counts as an improvement."""
    save_strategy: AnyCase[Interval] = "steps"
    """When to write to `checkpoints/`."""
    save_steps: PositiveFloat = 500
    """Steps between checkpoints or, below 1, a share of the run."""
    save_minutes: PositiveFloat = 10
    """Most time between checkpoints."""
    save_total_limit: PositiveInt | None = 2
    """How many of the newest checkpoints to keep, beside the best. If null, all."""
    ddp_backend: str | None = None
    """Back end of `torch.distributed`."""
    ddp_timeout: PositiveInt = 1800
    """Seconds that a rank waits for the others."""
    ddp_bucket_cap_mb: PositiveInt | None = None
    """Size of DDP's gradient buckets."""

    @model_validator(mode="before")
    @classmethod
    def _read_trl_spellings(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        values = {
            key: value
            for key, value in given.items()
            if key not in HARMLESS or (value != HARMLESS[key] and _lowered(value) != str(HARMLESS[key]).lower())
        }
        if "gradient_checkpointing" in values:
            values["activation_checkpointing"] = values.pop("gradient_checkpointing")
        for key in ("save_strategy", "eval_strategy"):
            if values.get(key) is False:  # YAML reads a bare `no` as false
                values[key] = "no"
        if isinstance(metric := values.get("metric_for_best_model"), str):
            values["metric_for_best_model"] = metric.removeprefix("eval_")
        if "eval_steps" in values:
            values.setdefault("eval_strategy", "steps")
        if values.get("report_to", "none") in ("none", None, ["none"]):
            values.pop("report_to", None)
        return values

    @model_validator(mode="after")
    def _best_needs_validation(self) -> TrainingSettings:
        if self.keeps_best and self.eval_strategy == "no":
            raise ValueError("cannot find the best adapter without validating; set training.eval_steps")
        return self

    @property
    def keeps_best(self) -> bool:
        return self.load_best_model_at_end or self.early_stopping_patience is not None


_SPEED_KEYS = {"prefix_tree", "max_tokens_per_pass", "max_memory_gb"}
_SAVING_KEYS = {"save_strategy", "save_steps", "save_minutes", "save_total_limit"}
# They shape the adapter only where the best one is kept.
VALIDATION_KEYS = {
    "eval_strategy",
    "eval_steps",
    "load_best_model_at_end",
    "metric_for_best_model",
    "early_stopping_patience",
    "early_stopping_threshold",
}
OWN_KEYS = _SPEED_KEYS | _SAVING_KEYS | VALIDATION_KEYS  # tooltune acts on these, and TRL is not given them

# They change how training runs or what it records, but not the adapter beyond rounding, so an edit does not retrain.
INCIDENTAL_TRAINING_KEYS = (
    _SPEED_KEYS
    | _SAVING_KEYS
    | {
        "activation_checkpointing",
        "torch_compile",
        "torch_empty_cache_steps",
        "logging_steps",
        "logging_first_step",
        "disable_tqdm",
        "report_to",
        "run_name",
        "project",
        "ddp_backend",
        "ddp_timeout",
        "ddp_bucket_cap_mb",
    }
)


class EvalSettings(Section):
    max_new_tokens: PositiveInt = 256
    """Longest reply that is decoded. Where a call is due, at least twice the reference's length."""


class ExportSettings(Section):
    gguf: CommaList[GgufType] = ["Q8_0"]
    """GGUF files to write beside the safetensors: any of F16, BF16, Q8_0, Q6_K, Q5_K_M, Q5_K_S and Q4_K_M."""
    gguf_optional: bool = False
    """Where llama.cpp is not installed, release the safetensors alone in place of stopping."""
    verify: bool = True
    """Load each file in its runtime, check it and score it. Without this, a release cannot be pushed."""
    verify_ollama: bool = True
    """Do so in Ollama too, where it is installed."""
    verify_turns: PositiveInt = 100
    """Most validation turns that each file is scored on."""
    max_accuracy_drop: Fraction = 0.02
    """A file fails if the whole 95% interval of its paired accuracy drop lies past this."""

    @field_validator("gguf", mode="before")
    @classmethod
    def _upper_case_once_each(cls, value: Any) -> Any:
        value = _split_commas(value)
        return list(dict.fromkeys(str(name).upper() for name in value)) if isinstance(value, list) else value


class Recipe(Section):
    output_dir: Path
    """The run folder."""
    model: ModelSettings
    format: FormatSettings = Field(default_factory=FormatSettings)
    data: DataSettings
    augment: AugmentSettings = Field(default_factory=AugmentSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    export: ExportSettings = Field(default_factory=ExportSettings)

    @field_validator("output_dir")
    @classmethod
    def _expand_home(cls, path: Path) -> Path:
        return path.expanduser()


VERSIONS_KEY = "versions"  # a record in a run's config.yaml, not a setting
