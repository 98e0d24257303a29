"""Downloads a Universal Dependencies treebank, once, for `--data ud:en_ewt@r2.16`."""

import http.client
import os
import re
import shutil
import tarfile
import tempfile
import urllib.error
import urllib.request
import zlib
from pathlib import Path

from platformdirs import user_cache_path

from actstore.corpus.tables import split_in
from actstore.messages import ActstoreError, notify, unknown_choice

PREFIX = "ud:"
MAX_BYTES = 4 << 30
_DEFAULT_URL = "https://github.com/UniversalDependencies"
_CODES = """
    af:Afrikaans ar:Arabic be:Belarusian bg:Bulgarian ca:Catalan cs:Czech cy:Welsh da:Danish de:German el:Greek
    en:English es:Spanish et:Estonian eu:Basque fa:Persian fi:Finnish fr:French ga:Irish gl:Galician
    grc:Ancient_Greek he:Hebrew hi:Hindi hr:Croatian hu:Hungarian hy:Armenian id:Indonesian is:Icelandic it:Italian
    ja:Japanese ko:Korean la:Latin lt:Lithuanian lv:Latvian mr:Marathi mt:Maltese nl:Dutch no:Norwegian pl:Polish
    pt:Portuguese ro:Romanian ru:Russian sk:Slovak sl:Slovenian sr:Serbian sv:Swedish ta:Tamil te:Telugu th:Thai
    tr:Turkish uk:Ukrainian ur:Urdu vi:Vietnamese zh:Chinese
"""
_LANGUAGES = dict(pair.split(":") for pair in _CODES.split())


def treebank_files(name: str) -> list[Path]:
    """Its CoNLL-U files: train, dev, then test."""
    repository, release = _parse(name)
    cache = Path(os.environ.get("ACTSTORE_CACHE") or user_cache_path("actstore")) / "ud"
    folder = cache / f"{repository.lower()}@{release}"
    if not folder.is_dir():
        base = os.environ.get("ACTSTORE_UD_URL", _DEFAULT_URL).rstrip("/")
        _download(name, f"{base}/{repository}/archive/refs/tags/{release}.tar.gz", folder)
    order = {"train": 0, "dev": 1}
    return sorted(folder.glob("*.conllu"), key=lambda path: (order.get(split_in(path.name) or "", 2), path.name))


def _parse(name: str) -> tuple[str, str]:
    match = re.fullmatch(
        r"(?:([a-z]{2,3})_([a-z0-9]+)|(?:UD_)?([A-Za-z_]+-[A-Za-z0-9]+))@r?([0-9]+\.[0-9]+)", name[len(PREFIX) :], re.I
    )
    if not match:
        raise ActstoreError(f"Cannot read {name!r}. Name a treebank and its release, as in ud:en_ewt@r2.16.")
    code, treebank, repository, release = match.groups()
    if code and code.lower() not in _LANGUAGES:
        raise unknown_choice(
            "language", code, _LANGUAGES, "A repository's name works for any, as in ud:Wolof-WTB@r2.16."
        )
    # GitHub finds a repository in any letter case.
    return f"UD_{repository or f'{_LANGUAGES[code.lower()]}-{treebank.upper()}'}", f"r{release}"


def _download(name: str, url: str, folder: Path) -> None:
    notify(f"Downloading {url} to {folder}. Its licence is saved there too.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        unpacked = Path(scratch, "treebank")
        unpacked.mkdir()
        try:
            _unpack(url, Path(scratch, "archive"), unpacked)
        except (OSError, EOFError, zlib.error, tarfile.TarError, http.client.HTTPException) as error:
            unknown = isinstance(error, urllib.error.HTTPError) and error.code == 404
            advice = (
                "Check the treebank's name and release"
                if unknown
                else "Check the connection, or give its files with --data"
            )
            raise ActstoreError(f"Cannot download {name} from {url}: {error}. {advice}.") from error
        if not any(unpacked.glob("*.conllu")):
            raise ActstoreError(f"{url} holds no CoNLL-U files.")
        if not folder.exists():  # another process may have got there first
            unpacked.rename(folder)


def _unpack(url: str, archive: Path, folder: Path) -> None:
    with urllib.request.urlopen(url, timeout=60) as reply, open(archive, "wb") as stream:
        while piece := reply.read(1 << 20):
            if stream.write(piece) and stream.tell() > MAX_BYTES:
                raise OSError(f"it is over the limit of {MAX_BYTES >> 30} GB")
    size = 0
    with tarfile.open(archive, "r:gz") as members:
        for member in members:
            parts = member.name.split("/")
            if (
                member.isfile()
                and len(parts) == 2
                and re.fullmatch(r"[\w-]+\.conllu|LICENSE\.txt|README\.\w+", parts[1])
            ):
                if (size := size + member.size) > MAX_BYTES:
                    raise OSError(f"it unpacks to over the limit of {MAX_BYTES >> 30} GB")
                with open(folder / parts[1], "wb") as stream:
                    shutil.copyfileobj(members.extractfile(member), stream)  # type: ignore[arg-type]
