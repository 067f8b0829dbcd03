"""Atomic writes, versioned formats, locks, and the reading of text with cells."""
