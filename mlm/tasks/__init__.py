"""Fine-tuning: a folder for each task, with its reader, objective, predictor and metrics."""
