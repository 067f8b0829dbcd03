"""What training methods certify, and the networks and trials that the comparisons share."""
