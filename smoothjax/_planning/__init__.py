"""From the arguments of a public function to its answer.

`asking.ask` is the entry. `steps.make_job` lists the decisions that come before the first sample.
"""
