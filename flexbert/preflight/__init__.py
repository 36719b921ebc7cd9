"""Before a job: what it will train on and cost, and whether this machine can run it."""
