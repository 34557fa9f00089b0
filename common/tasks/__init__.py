"""Readers, targets, metrics and sample data. No framework, run or storage is known here."""
