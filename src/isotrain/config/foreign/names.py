"""The options of transformers, TRL, Axolotl and LLaMA-Factory, and what isotrain has for each.

Names are separated by spaces, and * matches anything. A whole name comes before a pattern.
"""

from isotrain.config.foreign import rules
from isotrain.config.foreign.advice import Rule

RENAMED = {
    "model_name_or_path pretrained_model_name_or_path base_model model_name model_id": "model",
    "model_revision revision_of_model": "revision",
    "tokenizer_name tokenizer_name_or_path tokenizer_config": "tokenizer",
    "tokens add_special_tokens additional_special_tokens": "add_tokens",
    "train_from_scratch reinit_weights": "from_scratch",
    "lora_r": "lora_rank",
    "lora_target_modules target_modules lora_target": "lora_targets",
    "quantization_bit": "quantize",
    "dataset_name train_file train_dataset data_path data_files input_file": "train_data",
    "validation_file eval_file val_data": "eval_data",
    "dataset_config_name": "dataset_config",
    "dataset_train_split": "train_split",
    "dataset_test_split": "eval_split",
    "dataset_text_field text_column_name": "text_column",
    "label_column_name": "label_column",
    "summary_column": "target_column",
    "stage rl task_type": "task",
    "max_seq_length max_seq_len sequence_len cutoff_len block_size model_max_length": "max_length",
    "max_source_length seq_len": "max_length",
    "excess_length_strategy truncation_mode": "overlong",
    "template chat_template_path chat_template_jinja": "chat_template",
    "num_train_epochs num_epochs max_epochs n_epochs": "epochs",
    "max_iters max_train_steps num_steps steps": "max_steps",
    "lr": "learning_rate",
    "min_lr": "min_learning_rate",
    "lr_scheduler_type scheduler": "lr_scheduler",
    "num_warmup_steps warmup_iters": "warmup_steps",
    "optim": "optimizer",
    "wd": "weight_decay",
    "grad_clip gradient_clip_val gradient_clipping": "max_grad_norm",
    "beta pref_beta rl_beta": "dpo_beta",
    "early_stopping_patience early_stopping_steps": "early_stopping",
    "dtype torch_dtype mixed_precision infer_dtype": "precision",
    "save_total_limit": "keep_checkpoints",
    "export_dir output_file out_dir": "output",
    "generation_max_length": "max_new_tokens",
    rules.WORKERS: "workers",
}

_OWN_METRICS = "isotrain knows which way each of its metrics improves."
_ANSWERS_ONLY = "sft learns the assistant's turns, and causal-lm learns all of a text."
TRANSLATED: dict[str, Rule] = {
    f"{rules.PER_DEVICE} {rules.ACCUMULATION} {rules.BATCH}": rules.batch_size,
    "num_workers": rules.num_workers,
    "bf16 bfloat16 pure_bf16": rules.bf16,
    "fp16 float16": rules.switch(precision="fp16"),
    "float32": rules.switch(precision="fp32"),
    "tf32": rules.tf32,
    "adam_beta1 adam_beta2": rules.betas,
    "cosine_min_lr_ratio": rules.floor_ratio,
    "lr_scheduler_kwargs": rules.scheduler_settings,
    "deepspeed": rules.deepspeed,
    "fsdp fsdp_*": rules.switch(strategy="fsdp"),
    "adapter finetuning_type use_peft use_lora lora": rules.lora,
    "load_in_4bit": rules.switch(quantize="nf4"),
    "val_set_size val_size test_size test_split_size": rules.held_out,
    "validation_split_percentage": rules.held_out_percent,
    "load_best_model_at_end": rules.best_model,
    "metric_for_best_model": rules.best_metric,
    "loss_type pref_loss dpo_loss_type": rules.loss_type,
    "do_sample": rules.sampling,
    "use_wandb use_mlflow use_tensorboard wandb_* mlflow_*": rules.trackers,
    "datasets dataset pretraining_dataset": rules.datasets("train_data", "train_split"),
    "test_datasets eval_dataset": rules.datasets("eval_data", "eval_split"),
    "activation_checkpointing": rules.switch(gradient_checkpointing=True),
    "torch_compile": rules.switch(compile=True),
    "full_determinism deterministic": rules.switch(exact=True),
    "use_cpu no_cuda": rules.switch(device="cpu"),
    "use_ray": rules.switch(launcher="ray"),
    "disable_tqdm": rules.switch(quiet=True),
    "predict_with_generate": rules.generated_scores,
    "greater_is_better": rules.own_model("higher_is_better", _OWN_METRICS),
    "dataloader_num_workers": rules.own_model("dataloader_workers", "Rows are tokenised once."),
    "completion_only_loss assistant_only_loss": rules.always(_ANSWERS_ONLY),
    "average_tokens_across_devices": rules.always("The loss is the mean over a whole step."),
    "lora_target_linear": rules.always("Without --lora-targets, all linear layers are adapted."),
    "shuffle_dataset shuffle_merged_datasets": rules.always("Rows are always shuffled, by --seed."),
}

NOT_NEEDED = {
    "do_train do_eval do_predict": "The command says what to do: train, evaluate or predict.",
    "resume_from_checkpoint auto_resume_from_checkpoints resume": (
        "Running the same command again resumes the run in --output-dir. To start from the "
        "weights of another checkpoint, give it as --model."
    ),
    "per_device_eval_batch_size per_gpu_eval_batch_size eval_batch_size eval_accumulation_steps "
    "auto_find_batch_size": rules.BY_TOKENS,
    "eval_strategy evaluation_strategy evals_per_epoch": (
        "A run with rows to evaluate on does so after each epoch, or every --eval-steps."
    ),
    "save_strategy saves_per_epoch save_first_step enable_jit_checkpoint": (
        "A run saves every --save-minutes, every --save-steps, when it is stopped, and at its end."
    ),
    "save_only_model save_safetensors save_on_each_node": (
        "Checkpoints hold all that a resume needs, and RUN/model holds the weights alone."
    ),
    "logging_* log_level log_level_replica log_on_each_node plot_loss skip_memory_metrics "
    "include_num_input_tokens_seen include_tokens_per_second": (
        "Every step is logged in RUN/metrics.jsonl, and drawn in RUN/report.html."
    ),
    "run_name project": "A run is named by its --output-dir.",
    "packing packing_strategy eval_packing sample_packing sample_packing_* eval_sample_packing "
    "neat_packing padding_free batch_flattening pad_to_* group_by_length length_column_name "
    "sortish_sampler train_sampling_strategy": (
        "Rows are packed or grouped by length within each step. --global-batch-size counts rows, "
        "not packs of them."
    ),
    "attn_implementation flash_attn flash_attn_* *_attention use_liger_kernel enable_liger_kernel "
    "liger_* use_unsloth use_unsloth_gc lora_*_kernel *cut_cross_entropy chunked_cross_entropy "
    "torch_compile_* gradient_checkpointing_kwargs activation_checkpointing_kwargs use_cache "
    "torch_empty_cache_steps": "isotrain chooses its kernels and their settings.",
    "bf16_full_eval fp16_full_eval": "--precision applies to evaluation too.",
    "local_rank ddp ddp_* device_map low_cpu_mem_usage accelerator_config master_addr "
    "master_port": "isotrain sets up its workers, from --workers and --strategy.",
    "dataloader_* dataset_num_proc dataset_processes preprocessing_* dataset_prepared_path "
    "tokenized_path overwrite_cache streaming dataset_streaming buffer_size": (
        "Rows are tokenised once, into a cache on disk that follows changes in the data."
    ),
    "test_file": "Give it as --data to `isotrain evaluate` or `isotrain predict`.",
    "dataset_dir data_dir": "Give the whole path of the data.",
    "remove_unused_columns label_names": "A task reads only the columns that it needs.",
    "data_seed": "--seed orders the rows too.",
    "model_type tokenizer_type base_model_config use_fast_tokenizer tokenizer_use_fast num_labels "
    "lora_task_type lora_fan_in_fan_out is_*_derived_model pad_token resize_vocab": (
        "This is worked out from the model's files and the data."
    ),
    "token hub_token hf_hub_token use_auth_token hf_use_auth_token": (
        "Set HF_TOKEN, or run `hf auth login`."
    ),
    "cache_dir": "Set HF_HOME for models, and ISOTRAIN_CACHE for data.",
    "merge_lora": "RUN/model has the adapter merged in, and RUN/adapter has it alone.",
    "precompute_ref_*": "dpo always computes the reference's scores before it trains.",
    "prediction_loss_only include_for_metrics batch_eval_metrics eval_do_concat_batches "
    "eval_use_gather_object compute_accuracy": "Each task has its own metrics.",
    "restore_callback_states_from_checkpoint": "A resume restores the whole state.",
    "try stop_poor_trials": "It belongs to `isotrain sweep`.",
    "strict": "Options are always checked.",
}

ABSENT = {
    "overwrite_output_dir": "A run is never overwritten. Delete it, or give a new --output-dir.",
    "push_to_hub hub_*": "Upload RUN/model with `hf upload`.",
    "train_on_inputs train_on_prompt": _ANSWERS_ONLY,
    "mask_history": 'Give "weight": 0 to each turn that is not to be learnt.',
    "max_samples max_train_samples max_eval_samples": "For a short trial, give --max-steps.",
    "load_in_8bit gptq fp8 fp8_*": "The only quantisation is --quantize nf4.",
    "quantization_method quantization_type double_quantization use_bnb_nested_quant bnb_*": (
        "--quantize nf4 has no settings."
    ),
    "use_dora use_rslora peft_* loraplus_* pissa_* relora* lora_modules_to_save modules_to_save "
    "additional_target": "LoRA is plain. It also trains a new head and the rows of --add-tokens.",
    "adapter_name_or_path lora_model_dir": "Give the adapter as --model. It names its base model.",
    "unfrozen_parameters freeze_*": "Name the modules to leave untrained with --freeze.",
    "optim_args optim_target_modules use_galore galore_* use_apollo apollo_* use_badam badam_* "
    "use_muon use_adam_mini": "The optimisers are adamw and sgd.",
    "special_tokens eos_token eot_tokens": (
        "The tokenizer's own are used, and none is needed for padding. --add-tokens adds others."
    ),
    "default_system default_system_message": "Put the message in a column named system.",
    "max_prompt_length max_completion_length max_target_length": "--max-length is the only limit.",
    "ref_model sync_ref_model ref_model_*": "dpo's reference is the model that it starts from.",
    "dataloader_drop_last ignore_data_skip": "Each epoch trains on every row once.",
    "interleave_probs mix_strategy": "Weigh the sources with --mix PATH=WEIGHT.",
    "parallelism_config tensor_parallel_size context_parallel_size sequence_parallel_degree "
    "activation_offloading": "To save memory, use --strategy fsdp and --gradient-checkpointing.",
    "num_beams generation_num_beams eval_num_beams generation_config length_penalty "
    "repetition_penalty no_repeat_ngram_size stop_strings": (
        "Set it in the model's generation_config.json, which applies."
    ),
    "use_comet comet_* use_swanlab swanlab_* use_trackio trackio_*": (
        "--report-to lists the trackers."
    ),
    "loss_watchdog_*": "A run stops when its loss is no longer finite.",
    "label_smoothing_factor label_smoothing dpo_label_smoothing neftune_noise_alpha rope_scaling "
    "disable_dropout eval_on_start eval_delay debug plugins num_return_sequences min_p "
    "min_new_tokens": "",
}

NEUTRAL_AT_ONE = {
    *("tensor_parallel_size", "context_parallel_size", "sequence_parallel_degree"),
    *("num_return_sequences", "repetition_penalty", "length_penalty"),
}

COUNTERPARTS = {
    "train_data": ["data"],
    "eval_data": ["data"],
    "data": ["train_data"],
    "train_split": ["split"],
    "eval_split": ["split"],
    "split": ["train_split"],
    "model": ["checkpoint", "run"],
    "checkpoint": ["model", "run"],
    "output_dir": ["output"],
    "output": ["output_dir"],
    "precision": ["dtype"],
    "max_tokens": ["max_new_tokens"],
}
"""What isotrain's other commands call an option."""
