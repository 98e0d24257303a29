"""Rewrites a store into the layout that an earlier release gave it, as docs/format.md describes both."""

import shutil

import pandas as pd

from actstore.compute.checksums import checksum
from actstore.store.io.files import Files, encode_table

MANIFEST = "corpus/manifest.json"


def as_the_second_release_wrote_it(store):
    """Its tables were named by their checksums alone, and it merged no small segments."""
    files = Files(store)
    manifest = files.read_document(MANIFEST)
    for tables in [*(segment["tables"] for segment in manifest["segments"]), manifest.get("tables", {})]:
        for name, entry in tables.items():
            path = f"corpus/{name}-{entry['checksum']:08x}.parquet"
            if path != entry["path"] and (store / entry["path"]).exists():
                (store / entry["path"]).rename(store / path)
            entry["path"] = path
    files.write_document(MANIFEST, manifest)
    shutil.rmtree(store / "corpus/merged", ignore_errors=True)


def as_the_first_release_wrote_it(store):
    """It had one segment, recorded neither sizes nor kinds nor offers, and gave tokens no `message_part`."""
    as_the_second_release_wrote_it(store)
    files = Files(store)
    manifest = files.read_document(MANIFEST)
    files.write_document(MANIFEST, {name: manifest[name] for name in ("name", "identity", "tables")})
    files.delete("corpus/offers.json")
    for path in store.glob("models/*/tokens.parquet"):
        plan_path = f"models/{path.parent.name}/plan.json"
        plan = files.read_document(plan_path)
        path.write_bytes(encode_table(pd.read_parquet(path).drop(columns="message_part", errors="ignore")))
        plan.get("segments", [plan])[0]["tables"]["tokens"] = checksum(path.read_bytes())
        files.write_document(plan_path, plan)
