"""Optimizers by parameter role, learning-rate schedules, clipping and the moving average."""
