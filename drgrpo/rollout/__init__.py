"""Rollouts: groups of completions for each prompt, with their log-probabilities."""

from .engine import Engine, StockEngine

__all__ = ["Engine", "StockEngine"]
