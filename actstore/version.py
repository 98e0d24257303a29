"""The version, also where actstore runs from a checkout without being installed."""

VERSION = "0.1.0"
