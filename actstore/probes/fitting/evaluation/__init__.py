"""Turns the predictions of fitted probes into metrics, audit checks and rows of the results folder."""
