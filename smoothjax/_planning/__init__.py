"""From the arguments of a public function to a job for the engine, and to its answer."""
