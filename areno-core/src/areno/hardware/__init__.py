"""Devices, their precision, and the memory that a process may use."""
