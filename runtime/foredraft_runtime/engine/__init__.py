"""Our own engine: one loop that schedules, drafts, runs the model, verifies and commits."""
