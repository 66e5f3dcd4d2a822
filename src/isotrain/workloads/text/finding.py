"""Get a model's folder from whatever names one: a run, a checkpoint, an adapter, a folder, a URL.

Every command finds its model here, so each of them takes all of these.
"""

import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from isotrain.config.resolved import CustomRecipe, TextRecipe
from isotrain.credentials import lacks_credential, openable
from isotrain.engine.seeds import generators_restored
from isotrain.errors import InputError, RunError
from isotrain.events import Activity, Listener, Notice
from isotrain.models import adapters, auto_maps
from isotrain.models.auto_maps import CONFIG, TOKENIZER, UntrustedCodeError
from isotrain.models.remote_code import save_code
from isotrain.models.sentence_encoder import copy_sentence_encoder
from isotrain.models.source import (
    ADAPTER_CONFIG,
    Source,
    fetch,
    is_small_file,
    load_tokenizer,
    with_code,
)
from isotrain.runs.checkpoints import digest
from isotrain.runs.liveness import advice
from isotrain.runs.record import ADAPTER, BLUEPRINT, MODEL, RECORD, WEIGHTS, RunRecord, read_record
from isotrain.runs.saved import SavedStep, chosen_step, named_step
from isotrain.runs.storage import Folder
from isotrain.runs.sweeps import SWEEP, best_trial
from isotrain.system.files import writing
from isotrain.system.scratch import scratch_folder
from isotrain.workers.machine import torch_threads
from isotrain.workloads.text.export import Outputs, copy_companions, export_checkpoint
from isotrain.workloads.text.tasks.base import SETTINGS_FILE


@dataclass(frozen=True)
class ModelFinder:
    cleanup: ExitStack
    """Removes the folders that are made for checkpoints, adapters and URLs."""
    emit: Listener
    downloads: bool = True
    """False for a dry run, which uses weights only if they are on this machine already."""
    vet: Callable[[Source], None] | None = None
    """Sees the config of --model, or of its base, before the weights are fetched. It may raise."""
    trusted: bool = False
    """--trust-remote-code. The sources that are returned then have their code."""
    code_revisions: Mapping[str, str] | None = None
    """The commits that a run used, of other repositories that hold a model's code."""
    _asking: tuple[str, ...] = ()
    """The adapters and checkpoints whose base model is being looked for."""

    def __call__(
        self, name: str, revision: str | None = None, *, weights: bool, option: str
    ) -> Source:
        """Return a local folder with a plain model. `option` is what errors call the model."""
        folder = location(name)
        vet = None if option == "--tokenizer" else self._vet
        found = folder and self._inside_run(folder, weights=weights)
        if isinstance(found, SavedStep):
            return self._from_checkpoint(found, weights=weights)
        if found is None or found.local_path is not None:
            name = str(found or name)
            source = fetch(
                name, revision, weights=weights and self.downloads, option=option, vet=vet
            )
        else:
            if vet is not None and (self.vet or weights):
                vet(self._download(found, weights=False))
            source = self._download(found, weights=weights and self.downloads)
        source = self._permitted(source)
        if source.is_adapter:
            return self._from_adapter(source, weights=weights)
        return source

    def _vet(self, source: Source) -> None:
        if not self.trusted:
            auto_maps.require_no_code(source.name, source.folder, CONFIG)
        if self.vet is not None:
            self.vet(self._permitted(source))

    def _permitted(self, source: Source) -> Source:
        return with_code(source, self.code_revisions) if self.trusted else source

    def adapter(self, name: str) -> Source:
        """Return a local folder with the adapter itself, and not with the merged model."""
        folder = location(name)
        if folder and read_record(folder):
            folder = folder / ADAPTER
        if folder is None or folder.local_path is not None:
            get = partial(fetch, str(folder or name), option="The adapter")
        else:
            get = partial(self._download, folder)
        if not (get(weights=False).folder / ADAPTER_CONFIG).is_file() or not (
            (source := get(weights=True)).is_adapter
        ):
            raise InputError(
                f"{name} is a whole model, and not an adapter. Give a run that was trained with "
                "--lora-rank or one of its checkpoints, or drop --adapter-only."
            )
        return self._permitted(source)

    def base_of(self, saved: SavedStep) -> Path | None:
        """The weights that the run started from, if its checkpoints need them."""
        recipe = saved.record.recipe
        assert isinstance(recipe, TextRecipe)
        if recipe.from_scratch or not (recipe.lora_rank or recipe.freeze):
            return None
        needs = "The checkpoint holds only what was trained, and its base model"
        remedy = "Restore the original."
        if (saved.run / MODEL).names():
            remedy = f"Restore the original, or use {saved.run / MODEL}."
        try:
            finder = self._for_base_of(str(saved.checkpoint.folder))
            finder = replace(finder, downloads=True, code_revisions=recipe.code_revisions)
            base = finder.stored(recipe.model, recipe.revision, weights=True)
        except UntrustedCodeError:
            raise
        except InputError as error:
            raise InputError(f"{needs} {recipe.model} can't be opened. {error} {remedy}") from None
        if base.fingerprint(weights=True) != saved.record.fingerprints["model"]:
            raise InputError(f"{needs} {base.name} has changed. {remedy}")
        return base.folder

    def stored(self, name: str, revision: str | None, *, weights: bool) -> Source:
        """Find a base model by the name that a run or an adapter has for it."""
        try:
            return self(openable(name), revision, weights=weights, option="The model")
        except (InputError, RunError) as error:
            if not lacks_credential(name):
                raise
            prefix = f"FSSPEC_{name.partition('://')[0].rpartition(':')[2].upper()}"
            raise InputError(
                f"{error} Its URL was stored without the credential. Give that through fsspec's "
                f"settings, such as the variables {prefix}_USERNAME and {prefix}_PASSWORD."
            ) from None

    def _inside_run(self, folder: Folder, *, weights: bool) -> Folder | SavedStep:
        """Replace a run by its model, and a checkpoint's folder by the checkpoint."""
        if _run_of_adapter(folder) and (folder.parent / MODEL).has("config.json"):
            return folder.parent / MODEL  # The adapter is merged there, with no need of its base.
        if _holds_model(folder):
            return folder
        refuse_own_model(folder)
        run = folder.parent if folder.name == MODEL and not folder.names() else folder
        if record := read_record(run):
            unfinished = record.status != "finished"
            return (
                run / BLUEPRINT if unfinished and not weights else self._model_of_run(run, record)
            )
        return named_step(folder) if names_a_checkpoint(folder) else folder

    def _model_of_run(self, run: Folder, record: RunRecord) -> Folder | SavedStep:
        if record.status == "finished":
            if record.exported_step != record.final_step:
                self.emit(Notice(f"Using the model of step {record.exported_step}, the best."))
            if (run / MODEL).names():
                return run / MODEL
            return chosen_step(run, record, self.emit)
        other = ""
        with suppress(InputError):
            saved = chosen_step(run, record, lambda _: None)
            other = f", or name a checkpoint: {saved.checkpoint.folder}"
        raise InputError(f"{run} has no model yet. {advice(run, record)}{other}.")

    def _from_checkpoint(self, saved: SavedStep, *, weights: bool) -> Source:
        checkpoint, folder = saved.checkpoint, self._scratch() / MODEL
        self.emit(Activity(f"Reading {checkpoint.folder}"))
        if weights and (self.downloads or saved.run.local_path):
            base = self.base_of(saved)
            with torch_threads(1):  # A run that starts from this needs the same bytes each time.
                export_checkpoint(saved, base, Outputs(Folder.at(folder)), trusted=self.trusted)
        else:
            (saved.run / BLUEPRINT).download(folder)
        return self._permitted(Source(checkpoint.folder.url, folder, None, checkpoint.identity))

    def _from_adapter(self, adapter: Source, *, weights: bool) -> Source:
        settings = adapters.read_adapter_config(adapter)
        name, finder = settings["base_model_name_or_path"], self._for_base_of(adapter.name)
        try:
            base = finder.stored(name, settings.get("revision"), weights=weights)
            config = adapters.merged_config(adapter, base)
        except UntrustedCodeError:
            raise
        except InputError as error:
            raise InputError(
                f"{adapter.name} is an adapter, and its base model can't be opened. {error} To "
                f"name another place, set base_model_name_or_path in its {ADAPTER_CONFIG}."
            ) from None
        folder, made_from = self._scratch(), None
        with writing(folder):
            if weights and adapter.has_all_weights() and base.has_all_weights():
                checksums = [source.fingerprint(weights=True) for source in (adapter, base)]
                _require_same_base(adapter, base, checksums[1])
                self.emit(Activity(f"Merging {adapter.name} into {base.name}"))
                with generators_restored(), torch_threads(1), torch.no_grad():
                    adapters.write_merged(adapter, base, folder, self._scratch())
                made_from = digest(checksums)
            else:
                config.save_pretrained(folder)
                save_code(config, folder / CONFIG)
            for source in (base, adapter):  # What the adapter has replaces what the base has.
                copy_companions(source, folder)
                copy_sentence_encoder(source.folder, folder)
            _copy_tokenizer(adapter if any(adapter.folder.glob("tokenizer*")) else base, folder)
            if (adapter.folder / SETTINGS_FILE).is_file():
                shutil.copyfile(adapter.folder / SETTINGS_FILE, folder / SETTINGS_FILE)
        return self._permitted(Source(adapter.name, folder, adapter.revision, made_from))

    def _download(self, folder: Folder, *, weights: bool) -> Source:
        self.emit(Activity(f"Fetching {folder}"))
        if not any(map(folder.has, ("config.json", ADAPTER_CONFIG, "tokenizer_config.json"))):
            raise InputError(f"{folder} holds no run and no model. Check the URL.")
        local = folder.download(
            self._scratch(), lambda name: weights or is_small_file(name) or name.endswith(".py")
        )
        source = Source(folder.url, local, None)
        if weights and not source.weight_files():
            raise InputError(f"{folder} has no weights ({WEIGHTS}). Check the URL.")
        return source

    def _for_base_of(self, name: str) -> "ModelFinder":
        if name in self._asking:
            raise InputError(f"{name} names itself as its base model.")
        return replace(self, _asking=(*self._asking, name))

    def _scratch(self) -> Path:
        return self.cleanup.enter_context(scratch_folder())


def location(name: str) -> Folder | None:
    """The folder that `name` stands for, or None if it can only be a name on the hub."""
    path = Path(name).expanduser()
    in_run = path.parent.name == "checkpoints" or path.name == MODEL
    if "://" in name or path.is_dir() or (in_run and path.parent.is_dir()):
        folder = Folder.at(name)
        is_sweep = folder.has(SWEEP) and not (_holds_model(folder) or folder.has(RECORD))
        return best_trial(folder) if is_sweep else folder
    return None


def names_a_checkpoint(folder: Folder) -> bool:
    """Other programs keep whole models and adapters in folders called checkpoints too."""
    return folder.parent.name == "checkpoints" and not _holds_model(folder)


def refuse_own_model(location: Folder) -> None:
    """Refuse a run of a user's own model, or a folder in one. It lacks the code to build it."""
    run, record = location, read_record(location)
    inside = location.name == MODEL or location.parent.name == "checkpoints"
    if record is None and inside and not location.has("config.json"):
        run = location.parent if location.name == MODEL else location.parent.parent
        record = read_record(run)
    if record is not None and isinstance(record.recipe, CustomRecipe):
        wait = "" if record.status == "finished" else f"{advice(run, record)}. "
        raise InputError(
            f"{run} trained a model from your own code, and holds only its weights, so evaluate, "
            f"predict and export can't use it. {wait}Build the model in Python and call "
            f"model.load_state_dict(safetensors.torch.load_file({str(run / MODEL / WEIGHTS)!r}))."
        )


def refuse_as_output(model: str, output_dir: str) -> None:
    """A run can't start from its own results: they change as it trains."""
    source, output = location(model), Folder.at(output_dir)
    if source is not None and f"{source}/".startswith(f"{output}/") and read_record(output):
        raise InputError(
            f"--model {model} is part of the run in --output-dir. To train that model further, "
            "give a new --output-dir. To resume the run, give the --model that it started from."
        )


def _copy_tokenizer(source: Source, folder: Path) -> None:
    try:
        tokenizer = load_tokenizer(source)
    except UntrustedCodeError:
        raise
    except InputError:  # The command may not need one, or may be given another.
        return
    tokenizer.save_pretrained(folder)
    save_code(tokenizer, folder / TOKENIZER)


def _holds_model(folder: Folder) -> bool:
    return folder.has("config.json") or folder.has(ADAPTER_CONFIG)


def _run_of_adapter(folder: Folder) -> RunRecord | None:
    with suppress(InputError):  # Another program may have written a run.json there.
        return read_record(folder.parent) if folder.name == ADAPTER else None
    return None


def _require_same_base(adapter: Source, base: Source, checksum: str) -> None:
    """An adapter inside a run must get the base model that the run trained it on."""
    folder = location(adapter.name)
    record = folder and _run_of_adapter(folder)
    if record and record.fingerprints["model"] != checksum:
        raise InputError(
            f"{adapter.name} is an adapter, and its base model {base.name} has changed. Restore "
            "the original."
        )
