"""`train`, which chooses a network and a recipe for the data, and then calls `fit`."""
