"""What every other package shares: the job, the plan, devices, errors, and a model's own small files."""
