import logging
import warnings
from importlib import import_module

from isotrain.system import library_logs


def test_logs_and_warnings_go_to_the_file_and_only_during_the_block(tmp_path, capsys):
    logger = logging.getLogger("isotrain")
    before = logger.handlers[:], logger.propagate, logging.lastResort, warnings.showwarning
    with library_logs.captured() as logs:
        logger.warning("a message from before there was a folder")
        logs.write_to(tmp_path)
        warnings.warn("a warning", stacklevel=1)
    written = (tmp_path / "driver.log").read_text()
    assert "before there was a folder" in written
    assert "UserWarning: a warning" in written
    assert capsys.readouterr().err == ""
    assert (logger.handlers, logger.propagate, logging.lastResort, warnings.showwarning) == before


def test_a_library_that_is_imported_during_the_block_keeps_its_handler(monkeypatch):
    logger, its_own = logging.getLogger("datasets"), logging.NullHandler()
    monkeypatch.setattr(logger, "handlers", [])
    with library_logs.captured():
        logger.addHandler(its_own)
    assert logger.handlers == [its_own]


def test_the_users_settings_for_progress_bars_come_back(monkeypatch):
    bars = import_module("huggingface_hub.utils.tqdm")
    monkeypatch.setattr(bars, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setattr(bars, "progress_bar_states", {})
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    bars.disable_progress_bars("uploads")
    with library_logs.captured():
        assert bars.are_progress_bars_disabled()
    assert bars.are_progress_bars_disabled("uploads")
    assert not bars.are_progress_bars_disabled()
