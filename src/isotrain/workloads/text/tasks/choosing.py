"""Choose and set up a task, either for training or for a model that is already trained."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import ValidationError

from isotrain.config.options import flag
from isotrain.config.recipe import Encoding, Recipe
from isotrain.config.registry import TASKS
from isotrain.data.columns import list_names
from isotrain.errors import InputError
from isotrain.models.configs import position_limit
from isotrain.models.source import Source, load_config
from isotrain.workloads.text.chat import builtin
from isotrain.workloads.text.tasks.base import SETTINGS_FILE, Task, TaskSettings
from isotrain.workloads.text.tasks.guessing import ColumnGuesser
from isotrain.workloads.text.tasks.preferences import refuse_pairs
from isotrain.workloads.text.tasks.sequence import label_column
from isotrain.workloads.text.tasks.token_columns import holds_lists, ids_column, unless_tokenised


def task_class(name: str) -> type[Task]:
    task: type[Task] = resolve_name(f"{__package__}.{TASKS[name]}")
    return task


def task_for_training(
    recipe: Recipe, model: Source, tokenizer_source: Source, guesser: ColumnGuesser
) -> Task:
    config = load_config(model)
    refuse_pairs(guesser, recipe.task)
    kind = task_class(recipe.task) if recipe.task else infer_from_data(guesser, config)
    _require_support(kind, config, model)
    columns = _training_columns(kind, guesser)
    guesser.refuse_unused(kind.name, columns)
    recipe.check_task(kind.name)
    for name in () if kind.reads_text else ("max_length", "overlong", "add_tokens", "tokenizer"):
        if getattr(recipe, name):
            raise InputError(f"{flag(name)} is for text, and the task is {kind.name}. Drop it.")

    tokenizer = load_tokenizer_for(kind, tokenizer_source, recipe)
    add_tokens(tokenizer, recipe.add_tokens or [])
    settings = TaskSettings(
        task=kind.name,
        columns=columns,
        max_length=max_length_of(kind, config, recipe.max_length, model),
        overlong=recipe.overlong or "truncate",
    )
    task = _checked(kind(settings, config, tokenizer))
    task.trained_elsewhere = not (model.folder / SETTINGS_FILE).is_file()
    task.configure(model, recipe)
    if recipe.from_scratch and recipe.tokenizer and kind.reads_text:
        fit_to_tokenizer(config.get_text_config(), tokenizer)
    return task


def task_of_model(model: Source, options: Encoding, guesser: ColumnGuesser | None = None) -> Task:
    """Set up a trained model's task. `guesser` tells sft from causal-lm if none was saved."""
    config, saved = load_config(model), read_settings(model.folder)
    name = options.task or (saved.task if saved else None)
    kind = task_class(name) if name else _infer_from_model(model, config, guesser)
    _require_support(kind, config, model)
    options.check_task(kind.name)
    elsewhere = saved is None
    if saved is None or saved.task != kind.name:
        saved = TaskSettings(task=kind.name, max_length=max_length_of(kind, config, None, model))
    settings = saved.model_copy(
        update={
            "max_length": max_length_of(
                kind, config, options.max_length or saved.max_length, model
            ),
            "overlong": options.overlong or "truncate",
        }
    )
    task = _checked(kind(settings, config, load_tokenizer_for(kind, model, options)))
    task.trained_elsewhere = elsewhere
    task.configure(model, None)
    return task


def read_settings(folder: Path) -> TaskSettings | None:
    path = folder / SETTINGS_FILE
    try:
        return TaskSettings.model_validate_json(path.read_bytes()) if path.is_file() else None
    except ValidationError:
        raise InputError(f"{path} is damaged. Remove it, and give --task.") from None


def _training_columns(kind: type[Task], guesser: ColumnGuesser) -> dict[str, str]:
    choose = partial(kind.choose_columns, guesser, labelled=True)
    if kind.takes_tokens:
        return choose()
    if columns := unless_tokenised(guesser, choose, labelled=True):
        return columns
    able = [name for name in TASKS if task_class(name).takes_tokens]
    raise InputError(
        f"{guesser.table.name} has tokens in {ids_column(guesser)!r}, which {kind.name} can't "
        "train on. Give the rows as they were before tokenising, and name their columns if they "
        f"are here. The tasks that take tokens are {', '.join(able)}."
    )


def infer_from_data(guesser: ColumnGuesser, config: Any) -> type[Task]:
    if ids_column(guesser) is None:
        return _first_match(guesser, config)
    with suppress(InputError):
        kind, trial = _first_match(guesser, config), guesser.copy()
        choose = partial(kind.choose_columns, trial, labelled=True)
        if unless_tokenised(trial, choose, labelled=True):
            return kind
    return _infer_from_tokens(guesser, config)


def _infer_from_tokens(guesser: ColumnGuesser, config: Any) -> type[Task]:
    label = label_column(guesser, config)
    if decodes := task_class("causal-lm").supports(config):
        # Beside a language model's tokens, a column such as "score" or "topic" is metadata.
        label = guesser.by_name("label", ("label", "labels"))
    if label and not holds_lists(guesser, label):
        amounts = task_class("regression").matches_data(guesser, config)
        return task_class("regression" if amounts else "classification")
    if decodes:
        return task_class("causal-lm")
    has_head = any(name.endswith("Classification") for name in config.architectures or [])
    if label is None and task_class("masked-lm").supports(config) and not has_head:
        return task_class("masked-lm")
    raise InputError(
        f"Can't tell the task from the tokens of {guesser.table.name} and a {config.model_type} "
        "model. Set --task to masked-lm, classification or regression. For any other, give the "
        "rows as text."
    )


def _first_match(guesser: ColumnGuesser, config: Any) -> type[Task]:
    for kind in map(task_class, TASKS):
        if kind.matches_data(guesser, config):
            return kind
    raise InputError(
        f"Can't tell the task from the columns of {guesser.table.name} "
        f"({list_names(guesser.table.columns)}) and a {config.model_type} model. Name "
        f"the columns, as with --text-column and --label-column, or set --task to one of "
        f"{', '.join(TASKS)}."
    )


def _infer_from_model(model: Source, config: Any, guesser: ColumnGuesser | None) -> type[Task]:
    for kind in map(task_class, TASKS):
        if kind.matches_model(config, guesser):
            return kind
    raise InputError(
        f"{model.name} ({', '.join(config.architectures or [config.model_type])}) is not trained "
        "for a task that isotrain knows. Train it first, or set --task."
    )


def _require_support(kind: type[Task], config: Any, model: Source) -> None:
    if not kind.supports(config):
        raise InputError(
            f"{model.name} is a {config.model_type} model, which can't do {kind.name}. Choose "
            "another model, or another --task."
        )


def max_length_of(kind: type[Task], config: Any, asked: int | None, model: Source) -> int:
    limit = position_limit(config)
    if asked and limit and asked > limit:
        raise InputError(f"--max-length is {asked}, and {model.name} takes {limit}. Lower it.")
    return asked or min(filter(None, [kind.usual_max_length(model), limit]))


def _checked(task: Task) -> Task:
    if not task.reads_text:
        return task
    special = task.tokenizer.num_special_tokens_to_add(pair="text_pair" in task.settings.columns)
    if task.settings.max_length <= special:
        raise InputError(
            f"--max-length {task.settings.max_length} leaves no room for text beside the "
            f"tokenizer's {special} special tokens. Raise it."
        )
    return task


def load_tokenizer_for(kind: type[Task], source: Source, options: Encoding) -> Any:
    tokenizer = kind.load_processor(source)
    if (template := options.chat_template) is None:
        return tokenizer
    if template in builtin.NAMES and not Path(template).is_file():
        template = builtin.builtin_template(template, tokenizer)
    elif "{{" not in template and "{%" not in template:
        try:
            template = Path(template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError):
            raise InputError(
                f"--chat-template {template} is neither a Jinja template nor a readable file. The "
                f"built-in templates are {' and '.join(builtin.NAMES)}."
            ) from None
    tokenizer.chat_template = template
    return tokenizer


def add_tokens(tokenizer: Any, tokens: list[str]) -> None:
    """Add ordinary tokens, which decoding keeps. Each matches text exactly as it is written."""
    from transformers import AddedToken

    def encoded(token: str) -> list[int]:
        return list(tokenizer.encode(token, add_special_tokens=False))

    # Adding a word that is a token already would split every longer word that contains it.
    known = tokenizer.get_vocab() if tokens else {}
    if new := [token for token in tokens if encoded(token) != [known.get(token)]]:
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in new])
    for token in new:
        if not token or (decoded := tokenizer.decode(encoded(token))).strip() != token.strip():
            problem = f"would read it back as {decoded!r}" if token else "can't hold an empty one"
            raise InputError(
                f"--add-tokens can't add {token!r}: this tokenizer {problem}. Leave it out, or "
                "spell it in ASCII."
            )


def fit_to_tokenizer(config: Any, tokenizer: Any) -> None:
    config.vocab_size = len(tokenizer)
    config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
    if getattr(config, "pad_token_id", None) not in (None, tokenizer.pad_token_id):
        # The padding token's embedding is never trained, so the end token can't serve as padding.
        is_end = tokenizer.pad_token_id == tokenizer.eos_token_id
        config.pad_token_id = None if is_end else tokenizer.pad_token_id
