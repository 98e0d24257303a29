import pytest

from actstore.cli import main
from tests.support.data import planted_classes, snapshot, text_store

COMMANDS = {
    "extract": ["extract", "--model", "MODEL", "--store", "store.zarr", "--append"],
    "generate": ["generate", "--model", "MODEL", "--store", "replies.zarr"],
    "annotate": ["annotate", "store.zarr"],
    "patch": ["patch", "--model", "MODEL"],
}


@pytest.mark.parametrize("missing", [["week2"], ["week2.cvs"], ["one", "two"]], ids=str)
@pytest.mark.parametrize("command", COMMANDS)
def test_a_path_that_does_not_exist_is_never_a_text(command, missing, tiny, store, monkeypatch):
    text_store(store, planted_classes(4, 2, 2)[0])
    monkeypatch.chdir(store.parent)
    files = snapshot(store.parent)
    arguments = [str(tiny("gpt2")) if word == "MODEL" else word for word in COMMANDS[command]]
    with pytest.raises(SystemExit, match=f"No file {missing[0]}"):
        main([*arguments, *(word for name in missing for word in ("--data", name))])
    assert snapshot(store.parent) == files
