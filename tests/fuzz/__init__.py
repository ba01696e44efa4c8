"""Runs libFuzzer on graphshard's parsers; docs/testing.md describes it."""
