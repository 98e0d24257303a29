"""The version, also where actstore runs from a checkout without being installed."""

VERSION = "0.3.0"
