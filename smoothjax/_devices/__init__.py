"""Meshes, hosts, and the placing of arrays."""
