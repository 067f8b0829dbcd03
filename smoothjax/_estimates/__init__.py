"""Estimating the table of a full run from a small part of its samples.

Each input takes the very samples that `certify_dataset` would give it, but may stop at any look. It
has one random *coin*, which decides with its votes so far whether it goes on. An input that goes on
stands in for the like ones that stopped. A *miss* is a sample that does not vote for the label.

| File | Job |
| --- | --- |
| `yardstick` | From misses to the radius of a full run |
| `guesses` | What a full run would probably give, from the misses so far |
| `plan` | The looks, each input's chance of going on, and what a budget can buy |
| `thinning` | The question that the engine is asked |
| `trails` | What is kept of each input: its coin, and its misses at each look |
| `weighing` | From trails to unbiased figures and their errors. The argument is here |
| `journal` | The log |
| `estimating`, `result` | The public function, and what it returns |
"""
