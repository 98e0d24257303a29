"""Holds the version, so that it is known even in a checkout that has not been installed."""

VERSION = "0.3.0"
