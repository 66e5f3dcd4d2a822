"""Decide on the driver which weights are new and which are trained, and tell the user."""

from dataclasses import replace

from torch import nn

from isotrain.config.commands import TrainOptions
from isotrain.config.resolved import NO_PLAN, WeightPlan
from isotrain.data.joined import joined
from isotrain.data.tokens import Tokens
from isotrain.errors import InputError
from isotrain.events import Listener, Notice
from isotrain.models.building import Loaded, enable_gradient_checkpointing
from isotrain.models.loading_report import describe_loading
from isotrain.models.source import Source
from isotrain.models.tokens import embedding_tables
from isotrain.runs.record import RunRecord
from isotrain.workloads.text.tasks.base import Task
from isotrain.workloads.text.tokenized import Tokenized
from isotrain.workloads.text.vocabulary import find_added_tokens, survey_tokens
from isotrain.workloads.text.workload import adapt


class WeightPlanner:
    """Make this before the data is tokenised, and call `finish` after it."""

    def __init__(
        self, task: Task, model: Source, options: TrainOptions, previous: RunRecord | None
    ) -> None:
        self._task, self._model, self._options, self._previous = task, model, options, previous
        self.plan = previous.weight_plan if previous else NO_PLAN
        if options.quantize:
            from isotrain.models.quantization import require_bitsandbytes

            require_bitsandbytes()
        if options.from_scratch and previous is None:
            self.plan = WeightPlan(seed_per_weight=True)
        if options.lora_rank and previous is None:
            from isotrain.models.lora_targets import plan_layers

            self.plan = plan_layers(task.architecture.skeleton(), options)
        self._added = find_added_tokens(task.tokenizer, model, options)
        self._config = task.config.get_text_config()
        self._stored_size: int = getattr(self._config, "vocab_size", None) or 0
        if not task.reads_text:
            self._stored_size, self._named = 0, set[int]()
            return
        self._named = set(task.tokenizer.convert_tokens_to_ids(options.add_tokens or []))
        beyond = range(self._stored_size, len(task.tokenizer))
        if self._stored_size and beyond and (self._added.fits or self._named.issuperset(beyond)):
            self._config.vocab_size = len(task.tokenizer)  # `finish` undoes this if it is needless.

    def try_options(self) -> nn.Module | None:
        """Some options name parts of the model, so try them on a copy without weights."""
        options = self._options
        if not (options.freeze or options.lora_targets or options.gradient_checkpointing):
            return None
        model = self._task.architecture.skeleton()
        if options.gradient_checkpointing:
            enable_gradient_checkpointing(model)
        return adapt(Loaded(model), options, self.plan)

    def finish(self, data: Tokenized, emit: Listener) -> WeightPlan:
        train = joined([*data.train.values()])
        others = [
            *data.held_out.values(),
            *([] if data.calibration is None else [data.calibration]),
        ]
        new = self._settle_vocabulary([train, *others])
        if self._previous is not None:
            return self.plan
        for notice in self._survey(new, train):
            emit(Notice(notice))
        return self.plan

    def _settle_vocabulary(self, caches: list[Tokens]) -> set[int]:
        """Keep the larger vocabulary only if the run needs it. Return the new tokens."""
        stored, new = self._stored_size, self._added.ids
        if not stored or self._config.vocab_size == stored:
            return new
        highest = [cache.summary.highest_token for cache in caches]
        needed = {*highest, self._task.tokenizer.pad_token_id, *new, *self._named}
        if self._previous is None and max(needed) >= stored:
            self.plan = self.plan.model_copy(update={"stored_vocab_size": stored})
            return new | set(range(stored, self._config.vocab_size))
        if self.plan.stored_vocab_size is None:
            if self._previous and self._previous.origin and max(highest) >= stored:
                token = self._task.tokenizer.convert_ids_to_tokens(max(highest))
                raise InputError(
                    f"This data has the token {token!r}, for which the model has no embedding, "
                    "and a branch can't add one. Give the earlier run as --model, without "
                    "--branch-from."
                )
            self._config.vocab_size = stored
        return new

    def _survey(self, new: set[int], train: Tokens) -> list[str]:
        options, name = self._options, self._model.name
        # Only a local folder is known to have no weights. Any other may not be fetched yet.
        if name == str(self._model.folder) and not self._model.weight_files():
            return [] if options.from_scratch else [f"{name} has no weights. Add --from-scratch."]
        if options.from_scratch:
            return [
                f"--from-scratch ignores the trained weights of {name}. To start from them, give "
                "--no-from-scratch."
            ]
        if not self._model.has_all_weights():
            return ["A dry run fetches no weights, so it can't tell if any are missing or blank."]
        architecture = self._task.architecture.with_vocabulary(self.plan.stored_vocab_size)
        loaded = architecture.pretrained(self._model.folder)
        announced = architecture.output_layers() if self._task.head_change.starts_anew else []
        notices = describe_loading(loaded, announced)
        if self._added.fits is False:
            notices.append(
                f"--tokenizer numbers tokens differently from the tokenizer of {name}, so the "
                "trained embeddings don't match them. If you didn't mean that, drop --tokenizer."
            )
        if not (new or options.lora_rank or options.freeze or options.add_tokens):
            return notices

        tokenizer, tables = self._task.tokenizer, list(embedding_tables(loaded.model))
        used = train.used_tokens()
        tokens = survey_tokens(loaded.model, tokenizer, options, new, self._named, used)
        learnt = tokens.to_learn if options.lora_rank else []
        changes = {"fresh_rows": tokens.fresh_rows, "learnt_tokens": learnt}
        self.plan = self.plan.model_copy(update=changes)

        trial = replace(loaded, model=self._task.architecture.skeleton())
        if options.lora_rank:
            from isotrain.models.lora_targets import describe_targets, find_targets

            targets = find_targets(trial, options, self.plan)
            notices += describe_targets(trial.model, targets, options)
        adapted = adapt(trial, options, self.plan)
        if options.quantize:
            from isotrain.models.quantization import describe_quantization

            notices.append(describe_quantization(adapted))
        layers = {table: trial.model.get_submodule(table).parameters() for table in tables}
        frozen = [table for table in tables if not any(p.requires_grad for p in layers[table])]
        return notices + tokens.notices(tokenizer, lora=bool(options.lora_rank), frozen=frozen)
