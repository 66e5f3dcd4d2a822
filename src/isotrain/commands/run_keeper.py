"""Lock a run folder, and keep its run.json up to date."""

from collections.abc import Callable
from contextlib import ExitStack, suppress

from isotrain.config.resolved import TextRecipe
from isotrain.credentials import redact
from isotrain.errors import DivergedError, IsotrainError, StoppedError
from isotrain.events import Listener, Notice, TrainingStarted
from isotrain.runs import lock
from isotrain.runs.older_reading import refuse_other_examples
from isotrain.runs.record import MODEL, LayoutUse, RunRecord, library_versions, read_output_folder
from isotrain.runs.resume import OTHER_MASKS, changed_settings, check_resume
from isotrain.runs.scrubbing import scrub
from isotrain.runs.storage import PARTIAL, Folder
from isotrain.workloads.branching import may_branch

_LIBRARIES = ("isotrain", "torch", "transformers", "peft", "numpy")
_FAILURE_CHARACTERS = 2000


def has_progress(folder: Folder, record: RunRecord) -> bool:
    """Whether starting over would lose anything."""
    saved = bool(record.checkpoints(folder).complete_steps())
    return saved or record.status == "finished" or bool((folder / MODEL).names())


class RunKeeper:
    """Only the leading driver uses this. Under torchrun, every rank runs a driver."""

    record: RunRecord

    def __init__(self, folder: Folder, emit: Listener) -> None:
        self.folder = folder
        self._emit = emit
        self._token = ""

    def open(self, wanted: RunRecord, cleanup: ExitStack, stop: Callable[[], None]) -> RunRecord:
        """Lock the folder, and return the record of the new or resumed run in it."""

        def on_lost() -> None:
            self._emit(Notice(f"Another run has taken over {self.folder}, so this one stops."))
            stop()

        self._token = cleanup.enter_context(lock.hold(self.folder, self._emit, on_lost))
        self.record = self._reconcile(read_output_folder(self.folder), wanted)
        scrub(self.folder)
        if self.record.status != "finished":
            for name in self.folder.names():
                if name.startswith(PARTIAL):
                    self.folder.remove(name)
            self.update(status="running", failure=None, diverged=False, invocation=self._token)
            cleanup.push(self._note_failure)
        return self.record

    def note_layout(self, started: TrainingStarted, strategy: str, launcher: str) -> None:
        use = LayoutUse(
            first_step=started.completed_steps + 1,
            workers=started.workers,
            strategy=strategy,
            launcher=launcher,
            device=self.record.recipe.device_type,
            threads_per_worker=started.threads_per_worker,
            hardware=started.hardware,
            micro_batch_tokens=started.micro_batch_tokens,
            min_micro_batches=self.record.recipe.min_micro_batches,
            numerics_version=self.record.recipe.numerics_version,
            versions=library_versions(),
        )
        earlier = self.record.layouts[-1:] if started.completed_steps else []
        if self.record.recipe.exact and (warning := _exactness_warning(earlier, use)):
            self._emit(Notice(warning))
        # Older runs record no size, and have had a notice about their numerics version.
        knows_cut = any(each.micro_batch_tokens for each in earlier)
        if knows_cut and bool(self.record.fixed_cut) != bool(started.fixed_cut):
            now = "now" if started.fixed_cut else "no longer"
            self._emit(Notice(f"The micro-batch sizes are {now} part of the recipe. {OTHER_MASKS}"))
        self.update(layouts=[*self.record.layouts, use], fixed_cut=started.fixed_cut)

    def update(self, **changes: object) -> RunRecord:
        self.record = self.record.model_copy(update=changes)
        lock.require_held(self.folder, self._token)
        self.record.save(self.folder)
        return self.record

    def _reconcile(self, previous: RunRecord | None, wanted: RunRecord) -> RunRecord:
        if previous is None:
            return wanted
        changes = previous.differences(wanted)
        replanned = previous.weight_plan != wanted.weight_plan
        if (changes or replanned) and not has_progress(self.folder, previous):
            self._emit(Notice(f"The earlier run in {self.folder} saved nothing, and is replaced."))
            return wanted
        refuse_other_examples(self.folder, previous, wanted)
        remedy = "choose another --output-dir; "
        if may_branch(changes) and previous.checkpoints(self.folder).complete_steps():
            remedy += f"to go on from its last checkpoint, also give --branch-from {self.folder}; "
        remedy += "to start from its weights, give its model as --model"
        if getattr(wanted.recipe, "from_scratch", False):
            remedy += ", with --no-from-scratch"
        if {"train_data", "eval_data"} & changes.keys() and isinstance(wanted.recipe, TextRecipe):
            remedy += ". If a data file has not changed, give the --encoding that it was read with"
        notices = check_resume(changes, self.folder, remedy)
        if previous.status == "finished":
            return previous
        if wanted.coupled and not previous.coupled:
            notices.append(
                "The steps so far left out the experts' balance loss, which the model's config "
                "asks for. It is added from here on, so the logged loss will jump."
            )
        for notice in notices:
            self._emit(Notice(notice))
        renewed = ("recipe", "defaulted", "reading_version", "coupled", "reading", "start")
        return previous.model_copy(update={name: getattr(wanted, name) for name in renewed})

    def _note_failure(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error is not None and self.record.status != "finished":
            with suppress(IsotrainError):  # A failed write must not hide `error`.
                if isinstance(error, StoppedError | KeyboardInterrupt):
                    self.update(status="stopped")
                else:
                    failure, diverged = _describe_failure(error), isinstance(error, DivergedError)
                    self.update(status="failed", failure=failure, diverged=diverged)


def _describe_failure(error: BaseException) -> str:
    """The message, or both its ends: a worker's traceback has the cause in its last line."""
    kind = "" if isinstance(error, IsotrainError) else f"{type(error).__name__}: "
    text = redact(f"{kind}{error}").strip().encode(errors="replace").decode()
    half = _FAILURE_CHARACTERS // 2
    return text if len(text) <= _FAILURE_CHARACTERS else f"{text[:half]}\n...\n{text[-half:]}"


def _exactness_warning(earlier: list[LayoutUse], now: LayoutUse) -> str | None:
    """Return a warning if the hardware, thread count or a library differs within the run."""

    def conditions(use: LayoutUse) -> dict[str, object]:
        machine = {"--threads-per-worker": use.threads_per_worker, "the hardware": use.hardware}
        return machine | {name: use.versions.get(name) for name in _LIBRARIES}

    causes = [f"the workers' hardware differs: {now.hardware}"] if ";" in now.hardware else []
    for before in earlier:
        causes += changed_settings(conditions(before), conditions(now)).values()
    if not causes:
        return None
    return (
        f"--exact can't promise the same bytes as another run's: {'; '.join(causes)}. The model "
        "will still be the same within rounding."
    )
