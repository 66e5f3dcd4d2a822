from pathlib import Path

from isotrain.runs.storage import Folder


def test_the_parent_of_a_top_level_folder_is_the_root_and_not_the_current_folder(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "isotrain-no-such-folder").mkdir()
    folder = Folder.at("/isotrain-no-such-folder")
    assert folder.parent.local_path == Path("/")
    assert folder.name not in folder.parent.names()
    folder.parent.remove(folder.name)
    assert (tmp_path / folder.name).is_dir()
