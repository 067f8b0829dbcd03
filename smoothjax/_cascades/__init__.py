"""Models made of stages, in which cheap ones answer most rows."""
