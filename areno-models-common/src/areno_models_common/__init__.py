"""Recurrent layers for AReno's hybrid model families."""
