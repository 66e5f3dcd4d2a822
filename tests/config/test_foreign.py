"""Options of other trainers get one error, whose advice gives a config that isotrain accepts."""

import dataclasses
import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

import isotrain
from isotrain import InputError
from isotrain.config.commands import CustomOptions, TrainOptions
from isotrain.config.foreign import RULES, names, translate
from isotrain.config.loading import load_options
from isotrain.config.mistakes import hint_for
from isotrain.config.schema import GROUPS
from tests.support.runs import invoke

AXOLOTL = """\
base_model: org/llama
model_type: LlamaForCausalLM
load_in_8bit: false
load_in_4bit: true
chat_template: tokenizer_default
datasets:
  - path: org/chats
    name: support
    type: chat_template
val_set_size: 0.05
output_dir: out
adapter: qlora
lora_model_dir:
sequence_len: 2048
sample_packing: true
lora_r: 32
lora_alpha: 16
lora_target_modules: [q_proj, v_proj]
wandb_project: support
wandb_entity:
use_tensorboard: true
gradient_accumulation_steps: 4
micro_batch_size: 2
num_epochs: 4
optimizer: paged_adamw_32bit
lr_scheduler: cosine
cosine_min_lr_ratio: 0.1
learning_rate: 0.0002
train_on_inputs: false
bf16: true
tf32: true
flash_attention: true
evals_per_epoch: 4
fsdp: [full_shard, auto_wrap]
fsdp_config:
  fsdp_offload_params: false
special_tokens:
  pad_token: "<|end|>"
"""
FROM_AXOLOTL = {
    **{"model": "org/llama", "train_data": "org/chats", "dataset_config": "support"},
    **{"quantize": "nf4", "lora_rank": 32, "lora_alpha": 16, "lora_targets": ["q_proj", "v_proj"]},
    **{"eval_fraction": 0.05, "output_dir": "out", "max_length": 2048, "global_batch_size": 8},
    **{"epochs": 4, "optimizer": "adamw", "lr_scheduler": "cosine", "learning_rate": 2e-4},
    **{"min_learning_rate": 2e-5, "precision": "bf16", "strategy": "fsdp"},
    "report_to": ("tensorboard", "wandb"),
}
LLAMA_FACTORY = """\
model_name_or_path: org/qwen
trust_remote_code: true
stage: dpo
do_train: true
finetuning_type: lora
lora_target: all
pref_beta: 0.2
pref_loss: sigmoid
deepspeed: examples/deepspeed/ds_z3_config.json
dataset: dpo_en_demo
template: qwen
cutoff_len: 1024
max_samples: 1000
overwrite_cache: true
preprocessing_num_workers: 16
dataloader_num_workers: 4
output_dir: saves/dpo
logging_steps: 10
save_steps: 500
plot_loss: true
overwrite_output_dir: true
report_to: none
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
learning_rate: 5.0e-6
num_train_epochs: 3.0
lr_scheduler_type: cosine
warmup_ratio: 0.1
bf16: true
ddp_timeout: 180000000
resume_from_checkpoint: null
ray_num_workers: 4
"""
FROM_LLAMA_FACTORY = {
    **{"model": "org/qwen", "trust_remote_code": True, "task": "dpo", "lora_rank": 8},
    **{"dpo_beta": 0.2, "strategy": "zero3", "train_data": "...", "max_length": 1024},
    **{"output_dir": "saves/dpo", "save_steps": 500, "report_to": None, "global_batch_size": 32},
    **{"learning_rate": 5e-6, "epochs": 3, "lr_scheduler": "cosine", "warmup_ratio": 0.1},
    **{"precision": "bf16", "workers": 4},
}
TRL = """\
model_name_or_path: org/gemma
model_revision: main
dtype: bfloat16
attn_implementation: flash_attention_2
use_peft: true
lora_target_modules: all-linear
dataset_name: org/capybara
dataset_test_split: test
packing: true
max_length: 512
assistant_only_loss: true
per_device_train_batch_size: 4
max_steps: -1
warmup_steps: 0.03
optim: adamw_torch_fused
adam_beta2: 0.95
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr: 1.0e-6}
eval_strategy: steps
eval_steps: 100
save_total_limit: 3
load_best_model_at_end: true
metric_for_best_model: eval_loss
greater_is_better: false
push_to_hub: true
hub_model_id: me/gemma
report_to: [wandb]
"""
FROM_TRL = {
    **{"model": "org/gemma", "revision": "main", "precision": "bf16", "lora_rank": 16},
    **{"train_data": "org/capybara", "eval_split": "test", "max_length": 512},
    **{"global_batch_size": 4, "warmup_ratio": 0.03, "optimizer": "adamw", "eval_steps": 100},
    **{"adam_betas": (0.9, 0.95), "lr_scheduler": "cosine", "min_learning_rate": 1e-6},
    **{"keep_checkpoints": 3, "best_metric": "loss", "report_to": ("wandb",)},
}
NEEDED = ["--model", "m", "--train-data", "d"]


def refusal(*words):
    result = invoke(*words)
    assert (result.exit_code, result.stdout, result.stderr.count("Error")) == (2, "", 1)
    return result.stderr


def replacements(message):
    return re.findall(r"  ->  (.*)", message)


@pytest.mark.parametrize(
    ("text", "expected"),
    [(AXOLOTL, FROM_AXOLOTL), (LLAMA_FACTORY, FROM_LLAMA_FACTORY), (TRL, FROM_TRL)],
    ids=["axolotl", "llama-factory", "trl"],
)
def test_following_one_error_turns_a_whole_config_into_isotrains(tmp_path, text, expected):
    (file := tmp_path / "c.yaml").write_text(text)
    message = refusal("train", file)
    assert "unknown" not in message
    named = re.findall(r"(\w+) \(line \d+\)", message)
    lines = [yaml.safe_dump({k: v}) for k, v in yaml.safe_load(text).items() if k not in named]
    for row in replacements(message):
        lines += [f"{setting}\n" for setting in re.split(r", (?=\w+: )", row)]
    file.write_text("".join(lines))
    options = load_options(TrainOptions, file, {})
    assert {name: getattr(options, name) for name in options.model_fields_set} == expected


def test_a_trainer_command_line_gets_flags_with_its_values_and_the_arithmetic():
    message = refusal(
        *shlex.split(
            "train --model_name_or_path 'my models/bert' --train_file=a_b.csv --do_train --lr 3e-5 "
            "--per_device_train_batch_size 4 --gradient_accumulation_steps 8 --workers 2 --fp16 "
            "--gradient_checkpointing True --lora_target_modules q_proj v_proj --torch_compile "
            "False --resume_from_checkpoint out/checkpoint-5"
        )
    )
    assert replacements(message) == [
        "--model 'my models/bert'",
        "--train-data a_b.csv",
        "--learning-rate 3e-5",
        "--global-batch-size 64",
        "--precision bf16",
        "--lora-targets q_proj,v_proj",
    ]
    assert "4 a device x 8 accumulated x 2 workers = 64" in message
    assert "doesn't compute in fp16" in message
    assert re.search(r"--resume_from_checkpoint\n +Running the same command again", message)
    assert "required" not in message


def test_the_arithmetic_says_what_it_assumes(monkeypatch):
    message = refusal("train", *NEEDED, "--gradient_accumulation_steps", 3)
    assert "8 a device (the default) x 3 accumulated x 1 worker = 24" in message
    assert "multiply by their number" in message
    monkeypatch.setenv("WORLD_SIZE", "16")
    message = refusal("train", *NEEDED, "--micro_batch_size", 2)
    assert "2 a device x 1 accumulated x 16 workers = 32" in message
    assert "--global-batch-size ..." in refusal("train", *NEEDED, "--micro_batch_size", "auto")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--num_train_epochs 3 --max_steps 900", []),
        ("--num_train_epochs 3 --max_steps -1", ["--epochs 3"]),
        ("--micro_batch_size 2 --batch_size 64", ["--global-batch-size 64"]),
        ("--batch_size 12 --gradient_accumulation_steps 4", ["--global-batch-size 48"]),
        ("--gradient_accumulation_steps 4 --batch_size 12", ["--global-batch-size 48"]),
        ("--micro_batch_size 2 --num_workers 8", ["--global-batch-size 2", "--workers 8"]),
        ("--torch_dtype float32 --bf16", ["--precision bf16"]),
        ("--bf16 false --dtype bfloat16", ["--precision bf16"]),
        ("--bf16 false --pure_bf16", ["--precision bf16"]),
        ("--use_peft false --lora_r 16", []),
    ],
)
def test_an_option_is_translated_as_the_others_make_it_count(words, expected):
    assert replacements(refusal("train", *NEEDED, *words.split())) == expected


def test_the_file_the_flags_typos_and_bad_values_share_one_error(tmp_path):
    text = "num_epochs: 2\nsed: 1\nweight_decay: lots\nmax_steps: 1\nmax-steps: 2\nzzz: 1\n"
    (file := tmp_path / "c.yaml").write_text(text)
    message = refusal("train", "--bf16", file, "--dryrun", "--strategy", "zero4")
    assert replacements(message) == ["epochs: 2", "--precision bf16"]
    for part in (
        "line 2: unknown option 'sed'. Did you mean 'seed'?",
        "line 5: 'max-steps' is set twice",
        "line 6: unknown option 'zzz'. See --help",
        "Did you mean '--dry-run'?",
        "--weight-decay can't be 'lots'",
        "--strategy can't be 'zero4'",
    ):
        assert part in message


def test_python_keywords_are_answered_with_keywords():
    with pytest.raises(InputError) as raised:
        isotrain.train(model="m", train_dataset=[{"text": "a"}], lr=3e-5, optimizer="adamw_torch")
    expected = ["train_data=...", "learning_rate=3e-05", "optimizer='adamw'"]
    assert replacements(str(raised.value)) == expected
    given = {"dataloader_num_workers": 2, "micro_batch_size": 4, "accumulate_grad_batches": 3}
    with pytest.raises(InputError, match=r"dataloader_workers=2(?s:.*)global_batch_size=12"):
        load_options(CustomOptions, None, given)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("predict run --batch_size 8", "batched by their tokens"),
        ("predict run --do_sample", "--temperature 1.0"),
        ("predict run --num_beams 4", "generation_config.json"),
        ("predict run --max_tokens 9", "--max-new-tokens 9"),
        ("predict run --lr 1", "This command doesn't use it"),
        ("predict --model run", "run as the first argument"),
        ("evaluate run --validation_file v.csv", "--data v.csv"),
        ("evaluate run --predict_with_generate", "->  --generate"),
        ("export run --torch_dtype float16", "--dtype fp16"),
        ("prepare --block_size 8", "--max-length 8"),
        ("plan --sequence_len 8", "--max-length 8"),
        ("verify --lora_r 8", "--lora-rank 8"),
        ("sweep --try epochs=1,2 --lr 1", "--learning-rate 1"),
        ("replay run --num_gpus 2", "--workers 2"),
        ("train --config c.yaml", "c.yaml as the first argument"),
        ("train c.yaml learning_rate=1e-5", "learning_rate=  ->  --learning-rate 1e-5"),
        ("train c.yaml cutoff_len=8", "cutoff_len=  ->  --max-length 8"),
        ("train --try epochs=1,2", "belongs to `isotrain sweep`"),
        ("train --task text-classification", "--task classification"),
        ("train --lr-scheduler constant_with_warmup", "--lr-scheduler constant\n"),
        ("train --lr_scheduler_type inverse_sqrt", "The choices are linear, cosine"),
        ("train --lr_scheduler_type constant --warmup_ratio 0.03", "Trainer ignores a warm-up"),
        ("train --stage ppo", "no such option:\n  --stage"),
        ("train --num_train_epochs 2.5", "--max-steps ..."),
        ("train --eval-steps 0.1", "a number of steps, not a share"),
        ("train --val_size 500", "not a count"),
        ("train --train_on_inputs", "no such option:\n  --train_on_inputs"),
        ("train --no_bf16", "--precision fp32"),
        ("train --lr 1 --learning-rate 2", "--learning-rate sets this already"),
        ("train --num_train_epoch 3", "Did you mean '--epochs'?"),
    ],
)
def test_each_command_gives_advice_in_its_own_options(words, advice):
    assert advice in refusal(*words.split())


def test_prepare_passes_over_a_training_files_keys_beside_a_foreign_flag(tmp_path):
    (file := tmp_path / "c.yaml").write_text("model: m\nlearning_rate: 1\n")
    assert "learning_rate" not in refusal("prepare", file, "--block_size", 8)


def test_the_stage_is_read_from_a_deepspeed_file(tmp_path):
    (file := tmp_path / "zero3.json").write_text(json.dumps({"zero_optimization": {"stage": 1}}))
    assert replacements(refusal("train", "--deepspeed", file)) == ["--strategy zero1"]


def test_no_secret_is_quoted(tmp_path):
    keys = ["hub_token", "hf_hub_token", "token", "wandb_api_key", "comet_api_key", "my_pasword"]
    text = "".join(f"{key}: s3cr3t\n" for key in keys)
    text += "mlflow_tracking_uri: https://me:s3cr3t@host\n"
    text += "datasets: [{path: 'https://me:s3cr3t@host/a.csv'}]\n"
    (file := tmp_path / "c.yaml").write_text(text)
    message = refusal("train", file, "--hub_token=s3cr3t", "--token", "-s3cr3t", "--tokn", "s3cr3t")
    assert all(key in message for key in keys)
    assert "s3cr3t" not in message


def test_every_argument_of_the_installed_trainer_is_known():
    from transformers import Seq2SeqTrainingArguments

    fields = {field.name for field in dataclasses.fields(Seq2SeqTrainingArguments) if field.init}
    foreign = fields - TrainOptions.model_fields.keys()
    assert len(foreign) > 80
    assert [name for name in foreign if translate(name, "1", {}, TrainOptions) is None] == []


@pytest.mark.parametrize("group", GROUPS.values(), ids=GROUPS)
def test_every_suggestion_is_accepted(group):
    """A plain new name keeps the user's value, so some value must pass; all others must pass."""
    renamed = " ".join(names.RENAMED).split()
    for name in RULES.keys() - group.model_fields.keys():
        verdicts = []
        for value in ("2", "0.5", "true", "sft", "cosine", "drop", "adamw_hf", "bfloat16"):
            advice = translate(name, value, {name: value}, group)
            options = {key: its for key, its in advice.options.items() if its is not ...}
            assert advice.options.keys() <= group.model_fields.keys()
            verdicts += [fields_accept(group, options)] if options else []
        keeps_value = name in renamed or re.search("size$|beta|percent|dataloader", name)
        assert not verdicts or (any if keeps_value else all)(verdicts) or "*" in name, name


def fields_accept(group, options):
    try:
        group.model_validate(options)
    except ValueError as error:
        return not any(its["loc"] and its["type"] != "missing" for its in error.errors())
    return True


def test_every_flag_that_a_note_names_exists():
    known = {name for group in GROUPS.values() for name in group.model_fields}
    values = ("true", "false", "full", "x")
    notes = {translate(name, value, {}, TrainOptions).note for name in RULES for value in values}
    named = {its.replace("-", "_") for its in re.findall(r"--([a-z-]+)", " ".join(notes))}
    assert len(named) > 15
    assert named <= known


@pytest.mark.parametrize("value", [[], [[1]], {"a": {}}, {1: 2}, [{"path": 3}], "", "\0", 1e999])
def test_no_value_breaks_the_advice(value):
    given = dict.fromkeys([name for name in RULES if "*" not in name], value)
    with pytest.raises(InputError, match="Some options can't be used"):
        load_options(TrainOptions, None, given)


def test_the_manual_shows_the_real_error():
    page = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
    line, shown = re.search(r"(?s)\$ isotrain (.*?)\n(Error: .*?)```", page).groups()
    assert refusal(*line.replace("\\", "").split()) == shown


def test_a_name_alone_gets_a_hint():
    assert hint_for("lr", TrainOptions) == " Use learning_rate."
    assert hint_for("epoch", TrainOptions) == " Did you mean 'epochs'?"
