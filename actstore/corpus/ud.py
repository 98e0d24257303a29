"""Downloads a Universal Dependencies treebank into a cache, for arguments such as `--data ud:en_ewt@r2.16`."""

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
# A treebank is named by a language code and its own name, as in en_ewt, or by its repository, as in Wolof-WTB.
_NAME = re.compile(r"(?:([a-z]{2,3})_([a-z0-9]+)|(?:UD_)?([A-Za-z_]+-[A-Za-z0-9]+))@r?([0-9]+\.[0-9]+)", re.IGNORECASE)
_KEPT_FILE = re.compile(r"[\w-]+\.conllu|LICENSE\.txt|README\.\w+")


def treebank_files(name: str) -> list[Path]:
    """Return a treebank's CoNLL-U files in the order train, dev, test. Download them if they are not in the cache."""
    repository, release = _parse_name(name)
    cache = Path(os.environ.get("ACTSTORE_CACHE") or user_cache_path("actstore")) / "ud"
    folder = cache / f"{repository.lower()}@{release}"
    if not folder.is_dir():
        base = os.environ.get("ACTSTORE_UD_URL", _DEFAULT_URL).rstrip("/")
        _download(name, f"{base}/{repository}/archive/refs/tags/{release}.tar.gz", folder)
    order = {"train": 0, "dev": 1}
    return sorted(folder.glob("*.conllu"), key=lambda path: (order.get(split_in(path.name) or "", 2), path.name))


def _parse_name(name: str) -> tuple[str, str]:
    """Return the repository and the tag that a name refers to: `UD_English-EWT` and `r2.16` for `ud:en_ewt@r2.16`."""
    match = _NAME.fullmatch(name[len(PREFIX) :])
    if not match:
        raise ActstoreError(f"Cannot read {name!r}. Name a treebank and its release, as in ud:en_ewt@r2.16.")
    code, treebank, repository, release = match.groups()
    if code:
        if code.lower() not in _LANGUAGES:
            advice = "A repository's name works for any, as in ud:Wolof-WTB@r2.16."
            raise unknown_choice("language", code, _LANGUAGES, advice)
        repository = f"{_LANGUAGES[code.lower()]}-{treebank.upper()}"  # GitHub finds it in any letter case
    return f"UD_{repository}", f"r{release}"


def _download(name: str, url: str, folder: Path) -> None:
    """Download and unpack a treebank in a scratch folder, then rename it, so that `folder` is whole if it exists."""
    notify(f"Downloading {url} to {folder}. Its licence is saved there too.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        archive = Path(scratch, "archive")
        unpacked = Path(scratch, "treebank")
        unpacked.mkdir()
        try:
            _fetch(url, archive)
            _unpack(archive, unpacked)
        except (OSError, EOFError, zlib.error, tarfile.TarError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError) and error.code == 404:
                advice = "Check the treebank's name and release"
            else:
                advice = "Check the connection, or give its files with --data"
            raise ActstoreError(f"Cannot download {name} from {url}: {error}. {advice}.") from error
        if not any(unpacked.glob("*.conllu")):
            raise ActstoreError(f"{url} holds no CoNLL-U files.")
        if not folder.exists():  # another process may have got there first
            unpacked.rename(folder)


def _fetch(url: str, path: Path) -> None:
    """Save what a URL holds to a file, and stop with an error if it is over `MAX_BYTES`."""
    with urllib.request.urlopen(url, timeout=60) as response, open(path, "wb") as stream:
        for piece in iter(lambda: response.read(1 << 20), b""):
            stream.write(piece)
            if stream.tell() > MAX_BYTES:
                raise OSError(f"it is over the limit of {MAX_BYTES >> 30} GB")


def _unpack(archive: Path, folder: Path) -> None:
    """Copy the CoNLL-U files, the licence and the README from the top folder of a repository's archive."""
    size = 0
    with tarfile.open(archive, "r:gz") as members:
        for member in members:
            parts = member.name.split("/")
            if not (member.isfile() and len(parts) == 2 and _KEPT_FILE.fullmatch(parts[1])):
                continue
            size += member.size
            if size > MAX_BYTES:
                raise OSError(f"it unpacks to over the limit of {MAX_BYTES >> 30} GB")
            with open(folder / parts[1], "wb") as stream:
                shutil.copyfileobj(members.extractfile(member), stream)  # type: ignore[arg-type]
