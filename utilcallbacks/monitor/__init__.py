"""One fit's life cycle: it runs the probes, folds their evidence and hands the results on."""
