"""Guarantees as frozen records that name their threat and their kind."""
