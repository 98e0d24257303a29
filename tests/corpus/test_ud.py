import io
import tarfile

import pytest

from actstore import ActstoreError
from actstore.corpus import load_corpus
from tests.support.data import conllu
from tests.support.servers import serving


@pytest.fixture
def requests(tmp_path, monkeypatch):
    archive, seen = io.BytesIO(), []
    with tarfile.open(fileobj=archive, mode="w:gz") as members:
        for name in ("en_ewt-ud-test", "en_ewt-ud-train", "not-to-release/source", "../outside"):
            data = conllu([f"1|{name}"]).encode()
            member = tarfile.TarInfo(f"UD_English-EWT-r2.16/{name}.conllu")
            member.size = len(data)
            members.addfile(member, io.BytesIO(data))

    def answer(_, path):
        seen.append(path)
        body = {"r2.16": archive.getvalue(), "r2.15": archive.getvalue()[:100]}.get(path.split("/")[-1][:5])
        return (200, {}, body) if body else (404, {}, b"")

    with serving(answer) as url:
        monkeypatch.setenv("ACTSTORE_UD_URL", url)
        monkeypatch.setenv("ACTSTORE_CACHE", str(tmp_path))
        yield seen


def test_a_release_is_downloaded_once(requests, tmp_path):
    for name in ("ud:en_ewt@r2.16", "ud:UD_English-EWT@2.16"):
        texts = load_corpus(name).texts
        assert texts[["text", "split"]].values.tolist() == [["en_ewt-ud-train", "train"], ["en_ewt-ud-test", "test"]]
    assert requests == ["/UD_English-EWT/archive/refs/tags/r2.16.tar.gz"]
    assert len(list(tmp_path.rglob("*.conllu"))) == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("en_ewt@r9.9", "name and release"),
        ("en_ewt@r2.15", "connection"),
        ("en_ewt", "its release"),
        ("xx_a@r2.1", "language"),
    ],
)
def test_a_failed_download_leaves_nothing(requests, tmp_path, name, message):
    with pytest.raises(ActstoreError, match=message):
        load_corpus(f"ud:{name}")
    assert not list(tmp_path.glob("ud/*"))
