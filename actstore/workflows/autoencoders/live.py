"""Loads the autoencoder behind a probe of its features, so that the probe can read new text."""

from typing import Any

from actstore.messages import ActstoreError
from actstore.models.autoencoders.loading import load_autoencoder
from actstore.probes.records import ProbeRecord
from actstore.workflows.autoencoders.inputs import Encoder


def encoder_for(record: ProbeRecord, sae: Any = None) -> Encoder | None:
    """Return the encoder whose features a probe reads, or None if it reads a model's own activations.

    `sae` is where the autoencoder is now, or the loaded one. Any other than the probe's own is refused.
    """
    stored = record.origin.autoencoder
    if stored is None:
        if sae is not None:
            raise ActstoreError("This probe reads no autoencoder's features, so leave out --sae.")
        return None
    if sae is None and stored["location"] is None:
        raise ActstoreError("This probe reads the features of an autoencoder that was not saved. Give it as `sae`.")
    autoencoder = load_autoencoder(stored["location"] if sae is None else sae)
    if autoencoder.digest not in (stored["digest"], stored.get("saved_digest")):
        raise ActstoreError(
            f"{autoencoder.location or 'This'} is a different autoencoder from the one whose features were probed."
        )
    return Encoder(autoencoder, stored["reads"]["component"])
